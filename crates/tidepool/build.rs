//! Links libtorch so that binaries run with no variable set. tch's own flags do not reach its dependents.

fn main() {
    let library = std::env::var("DEP_TCH_LIBTORCH_LIB").expect("torch-sys names libtorch's folder");
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::metadata=libtorch={library}");
    if std::env::var_os("CARGO_FEATURE_WHEEL").is_none() {
        println!("cargo::rustc-link-arg=-Wl,-rpath,{library}");
    }
    // No symbol of libtorch.so is used, but it is what loads the CUDA backend.
    println!("cargo::rustc-link-arg=-Wl,--no-as-needed,-ltorch");
}
