//! Which GPUs a run can use. Facts are gathered first, and the decision is a function of them alone.

use anyhow::{Result, anyhow, bail, ensure};

use crate::cuda_driver::{self, Card, CudaVersion, Driver};
use crate::operators;

/// The compute capability of Ampere, the first generation with matrix units for bf16.
pub(crate) const FIRST_BF16_CAPABILITY: u32 = 80;
/// Only the build of torch for CUDA 12.6 has kernels for earlier cards.
const TURING_CAPABILITY: u32 = 75;
const TORCH_VERSION: &str = "2.11.0";
/// PyPI has only the build for CUDA 13.
const TORCH_INDEX: &str = "https://download.pytorch.org/whl";

/// A GPU that libtorch can use.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Gpu {
    /// Its number in [`tch::Device::Cuda`], which counts only those in `CUDA_VISIBLE_DEVICES`.
    pub index: usize,
    /// The product's name.
    pub name: String,
    /// Its memory.
    pub total_bytes: u64,
    /// What is left beside other processes and one context of ours. Zero if there is no room for the context.
    pub free_bytes: u64,
    /// Whether it has matrix units for bf16.
    pub has_bf16: bool,
}

/// The visible GPUs, or none on a machine without any. One that is there but cannot be used is an error.
///
/// Measuring free memory opens and closes a context on each, which is slow: call this once. A rank gives its own as
/// `only`, so that it takes nothing from the others while they measure. Theirs then show no free memory.
pub fn gpus(only: Option<usize>) -> Result<Vec<Gpu>> {
    CudaFacts::gather(only).gpus()
}

/// All that decides which GPUs can be used.
#[derive(Debug, Clone)]
pub struct CudaFacts {
    /// `CUDA_VISIBLE_DEVICES`, which the driver has already applied to its cards.
    pub visible_devices: Option<String>,
    /// Whether there is a `/dev/nvidia0` or the like.
    pub has_device_nodes: bool,
    /// What the driver says.
    pub driver: Driver,
    /// None if libtorch has no CUDA backend. It matters only if the driver has started.
    pub libtorch: Option<CudaBuild>,
}

/// libtorch's CUDA backend.
#[derive(Debug, Clone)]
pub struct CudaBuild {
    /// The CUDA that it was built with.
    pub version: CudaVersion,
    /// Its description of itself. If it sees a GPU, that has compiler flags such as `code=sm_80`.
    pub description: String,
    /// How many GPUs it sees.
    pub num_gpus: usize,
}

impl CudaFacts {
    fn gather(only: Option<usize>) -> Self {
        let visible_devices = std::env::var_os("CUDA_VISIBLE_DEVICES").map(|list| list.to_string_lossy().into_owned());
        let mut facts = Self { visible_devices, has_device_nodes: false, driver: Driver::Missing, libtorch: None };
        if !facts.hides_all() {
            facts.has_device_nodes = has_device_nodes();
            facts.driver = cuda_driver::survey(only);
        }
        // libtorch prints a warning of its own when it is asked about a driver that does not work.
        if let Driver::Started { version: driver_version, .. } = facts.driver {
            facts.libtorch = CudaVersion::of_libtorch().map(|version| CudaBuild::gather(version, driver_version));
        }
        facts
    }

    /// What [`gpus`] returns on a machine like this.
    pub fn gpus(&self) -> Result<Vec<Gpu>> {
        let cards = self.usable_cards().map_err(|cause| anyhow!("{cause}; `devices.kind: Cpu` trains on the CPU"))?;
        let gpu = |(index, card): (usize, &Card)| Gpu {
            index,
            name: card.name.clone(),
            total_bytes: card.total_bytes,
            free_bytes: card.free_bytes,
            has_bf16: card.capability >= FIRST_BF16_CAPABILITY,
        };
        Ok(cards.iter().enumerate().map(gpu).collect())
    }

    fn usable_cards(&self) -> Result<&[Card]> {
        let (driver_version, cards) = match &self.driver {
            _ if self.hides_all() => return Ok(&[]),
            Driver::Missing if self.has_device_nodes => bail!(
                "there is an NVIDIA GPU in /dev, but its driver's library, libcuda.so.1, was not found; \
                 install the driver, or start the container with `--gpus all`"
            ),
            Driver::Missing => return Ok(&[]),
            Driver::Failed { version, error } => {
                bail!("the NVIDIA driver for CUDA {version} failed to start ({error}); see what `nvidia-smi` says")
            }
            Driver::Started { version, cards } => (version, cards),
        };
        let Some(Card { name, .. }) = cards.first() else {
            return match &self.visible_devices {
                _ if !self.has_device_nodes => Ok(&[]),
                Some(list) => bail!("CUDA_VISIBLE_DEVICES is `{list}`, which names no GPU of this machine"),
                None => bail!("there is an NVIDIA GPU in /dev, but its driver finds none; see what `nvidia-smi` says"),
            };
        };
        let Some(build) = suitable_build(*driver_version, cards) else {
            bail!(
                "the driver of {name} is too old: it runs CUDA {driver_version}, and every build of torch \
                 {TORCH_VERSION} needs CUDA 12 or later; update the driver to version 525 or later"
            )
        };
        let switch_build = format!(
            "if pip installed Tidepool, run `pip install torch=={TORCH_VERSION}+{build} --extra-index-url \
             {TORCH_INDEX}/{build}`, and in a checkout, run `./x build` on this machine with LIBTORCH unset"
        );
        let Some(libtorch) = &self.libtorch else {
            bail!("found {name}, but this libtorch is CPU-only; {switch_build}")
        };
        ensure!(
            driver_version.runs(libtorch.version),
            "the driver of {name} is too old: it runs CUDA {driver_version}, and libtorch needs CUDA {}; \
             {switch_build}",
            libtorch.version.0
        );
        ensure!(libtorch.num_gpus > 0, "the driver finds {name}, but libtorch could not start CUDA");
        if let Some(Card { name, capability, .. }) = cards.iter().find(|card| !libtorch.runs_on(card.capability)) {
            let has_suitable_build = build == format!("cu{}{}", libtorch.version.0, libtorch.version.1);
            let fix = if has_suitable_build { "leave that GPU out of CUDA_VISIBLE_DEVICES" } else { &switch_build };
            bail!(
                "this libtorch has no kernels for {name} (compute capability {}.{}); {fix}",
                capability / 10,
                capability % 10
            );
        }
        Ok(cards)
    }

    /// Whether the list is one of the customary ways to ask for no GPU. `NoDevFiles` is Slurm's.
    fn hides_all(&self) -> bool {
        self.visible_devices.as_deref().is_some_and(|list| ["", "-1", "none", "NoDevFiles"].contains(&list.trim()))
    }
}

/// The build of torch for a driver that runs `version`, if there is one. packaging/torch_build.py has the same rule.
fn suitable_build(version: CudaVersion, cards: &[Card]) -> Option<&'static str> {
    let are_all_old = cards.iter().all(|card| card.capability < TURING_CAPABILITY);
    match version {
        CudaVersion(..12, _) => None,
        CudaVersion(12, ..8) => Some("cu126"),
        _ if are_all_old => Some("cu126"),
        CudaVersion(12, _) => Some("cu128"),
        _ => Some("cu130"),
    }
}

impl CudaBuild {
    fn gather(version: CudaVersion, driver_version: CudaVersion) -> Self {
        // Asked about a driver that is too old, libtorch would print advice that is less exact than ours.
        if !driver_version.runs(version) {
            return Self { version, description: String::new(), num_gpus: 0 };
        }
        Self { version, description: operators::build_description(), num_gpus: tch::Cuda::device_count() as usize }
    }

    /// Whether the build has kernels for a card of `capability`. It is taken to, if its description does not say.
    fn runs_on(&self, capability: u32) -> bool {
        let targets = |flag| {
            let number = |rest: &str| rest.split(|c: char| !c.is_ascii_digit()).next()?.parse::<u32>().ok();
            self.description.split(flag).skip(1).filter_map(number)
        };
        // Machine code runs within its own generation. PTX is compiled for any later one.
        targets("code=sm_").any(|target| target <= capability && target / 10 == capability / 10)
            || targets("code=compute_").any(|target| target <= capability)
            || !self.description.contains("code=")
    }
}

fn has_device_nodes() -> bool {
    let number = |entry: std::fs::DirEntry| entry.file_name().to_str()?.strip_prefix("nvidia")?.parse::<u32>().ok();
    std::fs::read_dir("/dev").into_iter().flatten().flatten().find_map(number).is_some()
}
