//! Compiles the bindings of libtorch's store and Gloo.

use std::path::Path;

fn main() {
    let library = std::env::var("DEP_TCH_LIBTORCH_LIB").expect("torch-sys names libtorch's folder");
    println!("cargo::rerun-if-changed=cpp");
    cc::Build::new()
        .cpp(true)
        .std("c++17")
        .define("USE_C10D_GLOO", None)
        .include("cpp")
        .flag("-isystem")
        .flag(Path::new(&library).join("../include"))
        .flag("-isystem")
        .flag(Path::new(&library).join("../include/torch/csrc/api/include"))
        .debug(false)
        .file("cpp/c10d.cpp")
        .compile("tidepool_c10d");
}
