//! Compiles the C++ shim against the libtorch that torch-sys found.

use std::path::Path;

fn main() {
    let library = std::env::var("DEP_TCH_LIBTORCH_LIB").expect("torch-sys names libtorch's folder");
    println!("cargo::rerun-if-changed=src/shim.cpp");
    cc::Build::new()
        .cpp(true)
        .std("c++17")
        // `at::parallel_for` is inline, and serial without this.
        .flag("-fopenmp")
        .flag("-isystem")
        .flag(Path::new(&library).join("../include"))
        .debug(false)
        .file("src/shim.cpp")
        .compile("tidepool_shim");
    println!("cargo::rustc-link-lib=gomp");
}
