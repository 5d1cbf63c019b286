//! The GPUs that `plan` knows without having one.

use anyhow::Result;
use tch::Kind;
use tidepool_config::{input_error, unknown_name};
use tidepool_device::Speed;
use tidepool_torch::fastest_kind_of_card;

/// The share of its data sheet's rate that a card sustains in large products.
const PRODUCT_SHARE: f64 = 2.0 / 3.0;
/// The share of its data sheet's bandwidth that a card sustains in reading its memory.
const BANDWIDTH_SHARE: f64 = 5.0 / 6.0;
/// The bytes in a second that 16 lanes of PCIe sustain in one direction.
const PCIE_3: f64 = 12e9;
const PCIE_4: f64 = 25e9;
const PCIE_5: f64 = 50e9;

/// A kind of GPU. Its rates are the maker's, without sparsity, and for the SXM form where there is one.
#[derive(Debug)]
pub struct Card {
    pub name: &'static str,
    /// Its compute capability, as 86 for 8.6.
    pub capability: u32,
    /// Its memory as CUDA reports it, rounded down.
    pub memory_gib: u64,
    /// Its rate in the fastest type of 16 bits, with sums in f32.
    matrix_tflops: f64,
    f32_tflops: f64,
    gigabytes_per_s: f64,
    /// The bytes in a second to the host.
    link: f64,
}

static CARDS: [Card; 12] = [
    Card {
        name: "A10",
        capability: 86,
        memory_gib: 22,
        matrix_tflops: 125.0,
        f32_tflops: 31.2,
        gigabytes_per_s: 600.0,
        link: PCIE_4,
    },
    Card {
        name: "A100",
        capability: 80,
        memory_gib: 79,
        matrix_tflops: 312.0,
        f32_tflops: 19.5,
        gigabytes_per_s: 2039.0,
        link: PCIE_4,
    },
    Card {
        name: "A100-40GB",
        capability: 80,
        memory_gib: 39,
        matrix_tflops: 312.0,
        f32_tflops: 19.5,
        gigabytes_per_s: 1555.0,
        link: PCIE_4,
    },
    Card {
        name: "B200",
        capability: 100,
        memory_gib: 178,
        matrix_tflops: 2250.0,
        f32_tflops: 75.0,
        gigabytes_per_s: 7700.0,
        link: PCIE_5,
    },
    Card {
        name: "H100",
        capability: 90,
        memory_gib: 79,
        matrix_tflops: 989.0,
        f32_tflops: 67.0,
        gigabytes_per_s: 3350.0,
        link: PCIE_5,
    },
    Card {
        name: "H200",
        capability: 90,
        memory_gib: 139,
        matrix_tflops: 989.0,
        f32_tflops: 67.0,
        gigabytes_per_s: 4800.0,
        link: PCIE_5,
    },
    Card {
        name: "L4",
        capability: 89,
        memory_gib: 21,
        matrix_tflops: 121.0,
        f32_tflops: 30.3,
        gigabytes_per_s: 300.0,
        link: PCIE_4,
    },
    Card {
        name: "L40S",
        capability: 89,
        memory_gib: 44,
        matrix_tflops: 362.0,
        f32_tflops: 91.6,
        gigabytes_per_s: 864.0,
        link: PCIE_4,
    },
    Card {
        name: "RTX3090",
        capability: 86,
        memory_gib: 23,
        matrix_tflops: 71.0,
        f32_tflops: 35.6,
        gigabytes_per_s: 936.0,
        link: PCIE_4,
    },
    Card {
        name: "RTX4090",
        capability: 89,
        memory_gib: 23,
        matrix_tflops: 165.2,
        f32_tflops: 82.6,
        gigabytes_per_s: 1008.0,
        link: PCIE_4,
    },
    Card {
        name: "RTX5090",
        capability: 120,
        memory_gib: 31,
        matrix_tflops: 209.5,
        f32_tflops: 104.8,
        gigabytes_per_s: 1792.0,
        link: PCIE_5,
    },
    Card {
        name: "T4",
        capability: 75,
        memory_gib: 14,
        matrix_tflops: 65.0,
        f32_tflops: 8.1,
        gigabytes_per_s: 320.0,
        link: PCIE_3,
    },
];

impl Card {
    /// The card that the user has named.
    pub fn named(name: &str) -> Result<&'static Self> {
        let card = CARDS.iter().find(|card| card.name.eq_ignore_ascii_case(name));
        let names = CARDS.each_ref().map(|card| card.name);
        card.ok_or_else(|| {
            input_error!(
                "--devices: {}. Any other card is given by its memory, as in 16GiB",
                unknown_name("card", name, &names)
            )
        })
    }

    /// The card that the driver calls `product`, as in "NVIDIA A100-SXM4-40GB".
    pub fn of_product(product: &str) -> Option<&'static Self> {
        let product = product.replace("RTX ", "RTX");
        let words = Vec::from_iter(product.split([' ', '-']));
        let matches = CARDS.iter().filter(|card| card.name.split('-').all(|word| words.contains(&word)));
        matches.max_by_key(|card| card.name.len())
    }

    /// The rates that the card sustains when it computes in `kind`.
    pub fn speed(&self, kind: Kind) -> Speed {
        let has_matrix_units = kind == Kind::Half || kind == fastest_kind_of_card(self.capability);
        let tflops = if has_matrix_units { self.matrix_tflops } else { self.f32_tflops };
        Speed {
            product_rate: PRODUCT_SHARE * tflops * 1e12,
            bandwidth: BANDWIDTH_SHARE * self.gigabytes_per_s * 1e9,
            host_bandwidth: self.link,
        }
    }
}
