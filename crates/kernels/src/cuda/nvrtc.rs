//! NVRTC, the CUDA compiler that PyTorch's wheels ship as a library.
//!
//! It is not loaded through cudarc, which does not look in the wheel's folders and panics when it finds nothing.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow, bail, ensure};

const INVALID_OPTION: c_int = 5;
/// Every later card runs PTX for this capability, which every NVRTC of CUDA 12 and 13 knows.
const PORTABLE_CAPABILITY: u32 = 75;

type Handle = *mut c_void;
type Names = *const *const c_char;
type GetSize = unsafe extern "C" fn(Handle, *mut usize) -> c_int;
type GetBytes = unsafe extern "C" fn(Handle, *mut u8) -> c_int;

/// The two functions through which one of a program's outputs is read.
#[derive(Clone, Copy)]
struct Output {
    get_size: GetSize,
    get_bytes: GetBytes,
}

struct Nvrtc {
    version: unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int,
    create: unsafe extern "C" fn(*mut Handle, *const c_char, *const c_char, c_int, Names, Names) -> c_int,
    compile: unsafe extern "C" fn(Handle, c_int, Names) -> c_int,
    destroy: unsafe extern "C" fn(*mut Handle) -> c_int,
    log: Output,
    machine_code: Output,
    ptx: Output,
}

static NVRTC: LazyLock<Result<Nvrtc>> = LazyLock::new(Nvrtc::load);

/// NVRTC's version, as in `13.0`, or None if the library is not found.
pub(crate) fn nvrtc_version() -> Option<String> {
    let nvrtc = NVRTC.as_ref().ok()?;
    let mut major = 0;
    let mut minor = 0;
    // SAFETY: both pointers are to live integers.
    let status = unsafe { (nvrtc.version)(&raw mut major, &raw mut minor) };
    (status == 0).then(|| format!("{major}.{minor}"))
}

/// Machine code for a card of compute `capability`, or PTX if the card is newer than this NVRTC.
pub(super) fn compile(name: &str, text: &str, capability: u32) -> Result<Vec<u8>> {
    let nvrtc = NVRTC.as_ref().map_err(|error| anyhow!("{error:#}"))?;
    match nvrtc.build(name, text, &format!("sm_{capability}"), nvrtc.machine_code)? {
        Some(code) => Ok(code),
        None => nvrtc
            .build(name, text, &format!("compute_{PORTABLE_CAPABILITY}"), nvrtc.ptx)?
            .context("NVRTC knows no architecture that this card runs"),
    }
}

impl Nvrtc {
    fn load() -> Result<Self> {
        let library = open_library()?;
        // SAFETY: each field has the type that NVRTC's header gives the function. The library is never closed.
        unsafe {
            Ok(Self {
                version: symbol(library, c"nvrtcVersion")?,
                create: symbol(library, c"nvrtcCreateProgram")?,
                compile: symbol(library, c"nvrtcCompileProgram")?,
                destroy: symbol(library, c"nvrtcDestroyProgram")?,
                log: Output {
                    get_size: symbol(library, c"nvrtcGetProgramLogSize")?,
                    get_bytes: symbol(library, c"nvrtcGetProgramLog")?,
                },
                machine_code: Output {
                    get_size: symbol(library, c"nvrtcGetCUBINSize")?,
                    get_bytes: symbol(library, c"nvrtcGetCUBIN")?,
                },
                ptx: Output {
                    get_size: symbol(library, c"nvrtcGetPTXSize")?,
                    get_bytes: symbol(library, c"nvrtcGetPTX")?,
                },
            })
        }
    }

    /// Compiles `text` and reads the `output`. Gives None if the `architecture` is unknown.
    fn build(&self, name: &str, text: &str, architecture: &str, output: Output) -> Result<Option<Vec<u8>>> {
        let text = CString::new(text)?;
        let file_name = CString::new(format!("{name}.cu"))?;
        let target = CString::new(format!("--gpu-architecture={architecture}"))?;
        let options = [target.as_ptr(), c"--std=c++17".as_ptr()];
        let mut program = null_mut();
        // SAFETY: the strings outlive the calls, and the program is used only between its creation and its end.
        unsafe {
            let created = (self.create)(&raw mut program, text.as_ptr(), file_name.as_ptr(), 0, null(), null());
            ensure!(created == 0, "NVRTC could not start on {name} (error {created})");
            let outcome = match (self.compile)(program, options.len() as c_int, options.as_ptr()) {
                0 => read(program, output).map(Some),
                INVALID_OPTION => Ok(None),
                _ => read(program, self.log).and_then(|log| {
                    // Only the first line of a launch's error is shown.
                    let log = String::from_utf8_lossy(&log).replace('\0', "");
                    bail!("{name} does not compile: {}", Vec::from_iter(log.split_whitespace()).join(" "))
                }),
            };
            (self.destroy)(&raw mut program);
            outcome
        }
    }
}

/// # Safety
/// `program` is alive.
unsafe fn read(program: Handle, Output { get_size, get_bytes }: Output) -> Result<Vec<u8>> {
    let mut size = 0;
    // SAFETY: the caller's promise, and the buffer has the size that NVRTC asks for.
    unsafe {
        ensure!(get_size(program, &raw mut size) == 0, "NVRTC gave no output");
        let mut bytes = vec![0; size];
        ensure!(get_bytes(program, bytes.as_mut_ptr()) == 0, "NVRTC gave no output");
        Ok(bytes)
    }
}

/// # Safety
/// `F` is the type of a pointer to the function `name`.
unsafe fn symbol<F>(library: Handle, name: &CStr) -> Result<F> {
    // SAFETY: the name is a C string, and the caller's promise covers the type.
    unsafe {
        let address = libc::dlsym(library, name.as_ptr());
        ensure!(!address.is_null(), "NVRTC has no {name:?}");
        Ok(std::mem::transmute_copy(&address))
    }
}

/// The NVRTC of libtorch's own CUDA version, from the loader's path or else from beside libtorch.
fn open_library() -> Result<Handle> {
    ensure!(tch::utils::has_cudart(), "this libtorch is CPU-only, so it has no NVRTC");
    let version = tch::utils::version_cudart();
    let major = version / 1000;
    let minor = version % 1000 / 10;
    let name = format!("libnvrtc.so.{major}");
    let folders = library_folders(major);

    // NVRTC opens its second half by name alone, and finds it only if it is loaded already.
    let builtins = format!("libnvrtc-builtins.so.{major}.{minor}");
    let _ = folders.iter().find_map(|folder| open(&folder.join(&builtins), libc::RTLD_GLOBAL));

    let mut places = [PathBuf::from(&name)].into_iter().chain(folders.iter().map(|folder| folder.join(&name)));
    places.find_map(|path| open(&path, libc::RTLD_LOCAL)).with_context(|| format!("{name} was not found"))
}

/// Where libtorch's archive and the wheels for CUDA 13 and for CUDA 12 keep NVRTC.
fn library_folders(major: i64) -> Vec<PathBuf> {
    let Some(libtorch) = tidepool_torch::libtorch_folder() else { return Vec::new() };
    let wheels = libtorch.join("../../nvidia");
    vec![libtorch, wheels.join(format!("cu{major}/lib")), wheels.join("cuda_nvrtc/lib")]
}

fn open(path: &Path, visibility: c_int) -> Option<Handle> {
    let path = CString::new(path.as_os_str().as_bytes()).ok()?;
    // SAFETY: the path is a C string, and NVRTC's libraries are safe to load.
    let handle = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | visibility) };
    (!handle.is_null()).then_some(handle)
}
