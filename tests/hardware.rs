//! What is made of a machine, given facts about its GPUs or a fake `/proc` and `/sys`.

use tidepool_torch::{
    Card, CudaBuild, CudaFacts, CudaVersion, Driver, available_memory_bytes, available_memory_bytes_under, libraries,
};

const FLAGS: &str = "NVCC architecture flags: -gencode;arch=compute_75,code=sm_75;-gencode;arch=compute_80,code=sm_80;\
                     -gencode;arch=compute_90a,code=sm_90a;-gencode;arch=compute_120,code=compute_120\n";

fn driver(version: CudaVersion, capabilities: &[u32]) -> Driver {
    let card = |&capability| Card { name: format!("Card {capability}"), capability, total_bytes: 80, free_bytes: 70 };
    Driver::Started { version, cards: capabilities.iter().map(card).collect() }
}

fn machine(capabilities: &[u32]) -> CudaFacts {
    CudaFacts {
        visible_devices: None,
        has_device_nodes: !capabilities.is_empty(),
        driver: driver(CudaVersion(13, 0), capabilities),
        libtorch: Some(CudaBuild {
            version: CudaVersion(13, 2),
            description: FLAGS.into(),
            num_gpus: capabilities.len(),
        }),
    }
}

#[test]
fn usable_gpus_are_listed_in_order() {
    let gpus = machine(&[75, 89, 90, 130]).gpus().unwrap();
    let summary: Vec<_> = gpus.iter().map(|gpu| (gpu.index, gpu.has_bf16)).collect();
    assert_eq!(summary, [(0, false), (1, true), (2, true), (3, true)]);
    assert_eq!((&*gpus[1].name, gpus[1].total_bytes, gpus[1].free_bytes), ("Card 89", 80, 70));

    let mut unknown_kernels = machine(&[61]);
    unknown_kernels.libtorch.as_mut().unwrap().description.clear();
    assert_eq!(unknown_kernels.gpus().unwrap().len(), 1);
}

#[test]
fn a_machine_without_a_visible_gpu_has_none() {
    let unusable = CudaFacts { driver: Driver::Missing, ..machine(&[90]) };
    for facts in [
        machine(&[]),
        CudaFacts { driver: Driver::Missing, libtorch: None, ..machine(&[]) },
        CudaFacts { visible_devices: Some("0".into()), ..machine(&[]) },
        CudaFacts { visible_devices: Some("".into()), ..unusable.clone() },
        CudaFacts { visible_devices: Some("-1".into()), ..unusable },
    ] {
        assert_eq!(facts.gpus().unwrap(), [], "{facts:?}");
    }
}

#[test]
fn an_unusable_gpu_is_an_error_that_says_why() {
    let with_driver = |driver| CudaFacts { driver, ..machine(&[90]) };
    let failed = Driver::Failed { version: CudaVersion(13, 0), error: "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH".into() };
    let finds_none = with_driver(driver(CudaVersion(13, 0), &[]));
    for (facts, cause) in [
        (with_driver(Driver::Missing), "libcuda.so.1, was not found"),
        (with_driver(failed), "failed to start (CUDA_ERROR_SYSTEM_DRIVER_MISMATCH)"),
        (with_driver(driver(CudaVersion(12, 8), &[90])), "it runs CUDA 12.8, and libtorch needs CUDA 13"),
        (finds_none.clone(), "its driver finds none"),
        (CudaFacts { visible_devices: Some("4".into()), ..finds_none }, "CUDA_VISIBLE_DEVICES is `4`"),
        (CudaFacts { libtorch: None, ..machine(&[90]) }, "CPU-only"),
        (CudaFacts { libtorch: machine(&[]).libtorch, ..machine(&[90]) }, "libtorch could not start CUDA"),
        (machine(&[90, 70]), "no kernels for Card 70 (compute capability 7.0)"),
        (machine(&[100]), "no kernels for Card 100 (compute capability 10.0)"),
    ] {
        let message = facts.gpus().unwrap_err().to_string();
        assert!(message.contains(cause) && message.ends_with("`devices.kind: Cpu` trains on the CPU"), "{message}");
    }
}

#[test]
fn this_machine_can_be_described() {
    let libraries = libraries();
    assert_eq!(libraries.iter().map(|(name, _)| *name).collect::<Vec<_>>(), ["libtorch", "CUDA driver", "NCCL"]);
    assert!(libraries[0].1.starts_with("2.11.") && libraries[0].1.ends_with("libtorch_cpu.so"), "{libraries:?}");
    assert!(available_memory_bytes().unwrap() > 0);
}

/// Of a machine with 10,240 bytes available, and `files` in `/sys/fs/cgroup`.
fn available(groups: &str, mounts: &str, files: &[(&str, &str)]) -> u64 {
    let root = tempfile::tempdir().unwrap();
    let meminfo = "MemTotal:  99 kB\nMemFree:  1 kB\nMemAvailable:   10 kB\n";
    let of_process = [("meminfo", meminfo), ("self/cgroup", groups), ("self/mountinfo", mounts)];
    for (folder, files) in [("proc", &of_process[..]), ("sys/fs/cgroup", files)] {
        for (name, text) in files {
            let path = root.path().join(folder).join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
    }
    available_memory_bytes_under(root.path()).unwrap()
}

#[test]
fn available_memory_is_within_every_version_2_cgroup() {
    let mounts = "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n";
    let usage = [
        ("job/memory.current", "5000\n"),
        ("job/memory.stat", "file 3000\nshmem 1000\ninactive_file 1500\nactive_file 500\n"),
        ("job/task/memory.current", "1000\n"),
        ("other/memory.max", "1\n"),
    ];
    let with = |limits: &[_]| available("0::/job/task\n", mounts, &[&usage, limits].concat());
    assert_eq!(with(&[("job/task/memory.max", "max\n")]), 10_240);
    assert_eq!(with(&[("job/task/memory.max", "50000\n")]), 10_240);
    assert_eq!(with(&[("job/task/memory.max", "8000\n")]), 7000);
    assert_eq!(with(&[("job/task/memory.max", "8000\n"), ("job/task/memory.high", "4000\n")]), 3000);
    assert_eq!(with(&[("job/task/memory.max", "8000\n"), ("job/memory.max", "9000\n")]), 6000);
    assert_eq!(with(&[("job/memory.max", "2000\n")]), 0);
    assert_eq!(available("0::/\n", mounts, &[("memory.max", "700\n"), ("memory.current", "200\n")]), 500);
}

#[test]
fn available_memory_is_within_every_version_1_cgroup() {
    let groups = "5:cpu,cpuacct:/elsewhere\n4:memory:/docker/abc/task\n0::/\n";
    let mounts = |top| {
        format!(
            "37 36 0:33 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu,cpuacct\n\
             40 36 0:36 {top} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
        )
    };
    let on_host = [
        ("memory/memory.limit_in_bytes", "9223372036854771712\n"),
        ("memory/docker/abc/memory.limit_in_bytes", "6000\n"),
        ("memory/docker/abc/memory.usage_in_bytes", "5000\n"),
        ("memory/docker/abc/memory.stat", "inactive_file 1\ntotal_inactive_file 900\ntotal_active_file 100\n"),
    ];
    assert_eq!(available(groups, &mounts("/"), &on_host), 2000);
    let in_container = [("memory/task/memory.limit_in_bytes", "3000\n")];
    assert_eq!(available(groups, &mounts("/docker/abc"), &in_container), 3000);
    let unseen_ancestor = [("memory/memory.stat", "hierarchical_memory_limit 4000\n")];
    assert_eq!(available(groups, &mounts("/docker/abc"), &unseen_ancestor), 4000);
}

#[test]
fn available_memory_needs_meminfo_but_no_cgroup() {
    assert_eq!(available("", "", &[]), 10_240);
    let error = available_memory_bytes_under(tempfile::tempdir().unwrap().path()).unwrap_err();
    assert!(error.to_string().ends_with("proc/meminfo"), "{error}");
}
