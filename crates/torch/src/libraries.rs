//! The native libraries that this process finds.

use std::ffi::{c_int, c_void};
use std::path::{Path, PathBuf};

use crate::cuda_driver::{self, CudaVersion};
use crate::operators;

/// Each library's name, and its version and place or that it was not found. It opens no context on a GPU.
pub fn libraries() -> Vec<(&'static str, String)> {
    let driver = cuda_driver::version().map(|version| format!("for CUDA {version}"));
    let found = [
        ("libtorch", Some(libtorch()), "libtorch_cpu.so"),
        ("CUDA driver", driver, "libcuda.so"),
        ("NCCL", nccl(), "libnccl.so"),
    ];
    let describe = |(name, version, file)| match (version, loaded_path(file)) {
        (Some(version), Some(path)) => (name, format!("{version}, at {path}")),
        (version, _) => (name, version.unwrap_or_else(|| "not found".into())),
    };
    found.map(describe).into()
}

/// The folder from which libtorch was loaded.
pub fn libtorch_folder() -> Option<PathBuf> {
    Some(Path::new(&loaded_path("libtorch_cpu.so")?).parent()?.into())
}

fn libtorch() -> String {
    let description = operators::build_description();
    let version = description.split_once("TORCH_VERSION=").and_then(|(_, rest)| rest.split(',').next());
    let backend = CudaVersion::of_libtorch().map_or_else(|| "CPU".into(), |version| format!("CUDA {version}"));
    format!("{}, {backend} build", version.unwrap_or("unknown version"))
}

/// NCCL's version. It is not loaded through cudarc, which never tries the only name that PyTorch's wheels ship.
fn nccl() -> Option<String> {
    type GetVersion = unsafe extern "C" fn(*mut c_int) -> c_int;
    let mut number = 0;
    // SAFETY: the names are C strings, neither pointer is used if null, and the type is that of NCCL's header.
    // The library is never closed.
    let status = unsafe {
        let library = libc::dlopen(c"libnccl.so.2".as_ptr(), libc::RTLD_LAZY).as_mut()?;
        let symbol = libc::dlsym(library, c"ncclGetVersion".as_ptr());
        std::mem::transmute::<*mut c_void, Option<GetVersion>>(symbol)?(&raw mut number)
    };
    // Versions before 2.9 have one digit for the minor.
    let major_unit = if number < 10_000 { 1000 } else { 10_000 };
    (status == 0).then(|| format!("{}.{}.{}", number / major_unit, number % major_unit / 100, number % 100))
}

/// The path of the mapped file whose name starts with `name`.
fn loaded_path(name: &str) -> Option<String> {
    let maps = std::fs::read_to_string("/proc/self/maps").ok()?;
    let mut paths = maps.lines().filter_map(|line| line.get(line.find('/')?..));
    paths.find(|path| path.rsplit('/').next().is_some_and(|file| file.starts_with(name))).map(Into::into)
}
