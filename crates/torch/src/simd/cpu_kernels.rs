//! Which instruction set the CPU kernels run with.

use std::cell::Cell;
use std::sync::LazyLock;

use tch::{Device, Kind, Tensor};

/// A build of our CPU kernels that this processor can run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CpuKernels(pub(crate) Instructions);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Instructions {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    Portable,
}

thread_local! {
    static CHOSEN: Cell<Option<CpuKernels>> = Cell::new(CpuKernels::available().first().copied());
}

impl CpuKernels {
    /// The builds that this processor can run, fastest first. The fastest is the one that is used.
    pub fn available() -> &'static [Self] {
        static AVAILABLE: LazyLock<Vec<CpuKernels>> = LazyLock::new(|| {
            let sets = [
                #[cfg(target_arch = "x86_64")]
                (Instructions::Avx512, is_x86_feature_detected!("avx512f")),
                #[cfg(target_arch = "x86_64")]
                (Instructions::Avx2, is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")),
                (Instructions::Portable, true),
            ];
            sets.into_iter().filter(|&(_, is_present)| is_present).map(|(set, _)| CpuKernels(set)).collect()
        });
        &AVAILABLE
    }

    /// For tests and benchmarks: runs `body` with `kernels` on this thread, or with their twins for None.
    pub fn using<T>(kernels: Option<Self>, body: impl FnOnce() -> T) -> T {
        struct Restore(Option<CpuKernels>);
        impl Drop for Restore {
            fn drop(&mut self) {
                CHOSEN.set(self.0);
            }
        }
        let _restore = Restore(CHOSEN.replace(kernels));
        body()
    }

    /// The kernels for `tensors`, if they are all f32, on the CPU and not empty.
    pub(crate) fn for_tensors<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Option<Self> {
        let suits =
            |tensor: &Tensor| tensor.device() == Device::Cpu && tensor.kind() == Kind::Float && tensor.numel() > 0;
        Self::chosen().filter(|_| tensors.into_iter().all(suits))
    }

    pub(crate) fn chosen() -> Option<Self> {
        CHOSEN.get()
    }
}
