//! torchrun, Slurm, and ranks that a network lies between.

use std::collections::HashSet;
use std::process::{Command, Stdio};

use rustix::process::{Signal, kill_process};
use tidepool_collective::{Launch, Rank};

use super::failures::{hold_at_step_3, waiting_trial};
use super::{finish, on_ranks};
use crate::support::{Ended, Trial, peer_python};

fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// Runs one process after each of `shells`, and compares the run with a supervised one.
fn assert_same_as_supervised(shells: [String; 2]) {
    let trial = Trial::new("llama").set("devices.timeout_s=120");
    let children =
        shells.map(|shell| trial.command(&shell).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap());
    let [first, second] = children.map(|child| Ended::from(child.wait_with_output().unwrap()).succeeded());
    assert!(
        first.stderr.contains("2 generate and train") && second.stderr.is_empty() && second.stdout.is_empty(),
        "{}",
        second.stderr
    );
    trial.outcome().assert_same_run(&finish(on_ranks(Trial::new("llama"), 2)));
}

#[test]
fn ranks_join_from_slurms_variables() {
    let port = free_port();
    assert_same_as_supervised([0, 1].map(|rank| {
        format!("export SLURM_PROCID={rank} SLURM_LOCALID={rank} SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=localhost MASTER_PORT={port};")
    }));

    let read = |variables: &str| {
        let find =
            |name: &str| variables.split(' ').find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.into()));
        Launch::from_variables(find)
    };
    let launch = read(
        "SLURM_PROCID=9 SLURM_LOCALID=1 SLURM_STEP_NUM_TASKS=16 SLURM_STEP_TASKS_PER_NODE=8(x2) SLURM_STEP_NODELIST=gpu[07-08,11]-ib,x SLURM_JOB_ID=123456",
    );
    let Launch { own_rank, host, port, .. } = launch.unwrap().unwrap();
    assert_eq!(
        (own_rank, &*host, port),
        (Rank { rank: 9, local_rank: 1, local_ranks: 8, own_cores: None }, "gpu07-ib", 23456)
    );
    assert_eq!(read("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1").unwrap(), None);
    assert_eq!(read("SLURM_PROCID=0 SLURM_NTASKS=8").unwrap(), None);
    for (variables, words) in
        [("RANK=2 WORLD_SIZE=2", "only 2"), ("RANK=0 WORLD_SIZE=2", "MASTER_ADDR"), ("RANK=a", "no number")]
    {
        assert!(read(variables).unwrap_err().to_string().contains(words));
    }
}

fn slurm_launch(variables: &[(&str, &str)]) -> Launch {
    let common = [
        ("SLURM_PROCID", "0"),
        ("SLURM_STEP_NUM_TASKS", "8"),
        ("SLURM_STEP_TASKS_PER_NODE", "8"),
        ("SLURM_STEP_NODELIST", "gpu07"),
    ];
    let find = |name: &str| variables.iter().chain(&common).find(|pair| pair.0 == name).map(|pair| pair.1.into());
    Launch::from_variables(find).unwrap().unwrap()
}

#[test]
fn the_steps_of_neighbouring_slurm_jobs_all_get_ports_of_their_own() {
    let port = |job: usize, step: usize| {
        slurm_launch(&[("SLURM_JOB_ID", &job.to_string()), ("SLURM_STEP_ID", &step.to_string())]).port
    };
    let ports = HashSet::<_>::from_iter((123_456..123_520).flat_map(|job| (0..64).map(move |step| port(job, step))));
    assert_eq!(ports.len(), 64 * 64);
}

#[test]
fn cores_that_slurm_has_divided_among_tasks_are_not_divided_again() {
    let with_cpus = slurm_launch(&[("SLURM_CPUS_PER_TASK", "12")]).own_rank;
    // A task sees only its own cores if Slurm binds it, and otherwise all the node's.
    assert_eq!([12, 96].map(|visible| with_cpus.share_of_cores(visible)), [12, 12]);
    assert_eq!(slurm_launch(&[]).own_rank.share_of_cores(96), 12);

    let torchrun = [("SLURM_CPUS_PER_TASK", "96"), ("RANK", "0"), ("WORLD_SIZE", "8"), ("LOCAL_WORLD_SIZE", "8")];
    assert_eq!(slurm_launch(&torchrun).own_rank.share_of_cores(96), 12);
}

#[test]
#[ignore = "needs PyTorch's launcher"]
fn under_torchrun_a_run_survives_the_death_of_a_rank() {
    let trial = waiting_trial();
    let options = format!(
        "--nproc-per-node 2 --max-restarts 1 --master-addr 127.0.0.1 --master-port {} --no-python",
        free_port()
    );
    let shell = format!("set -- '{}' -m torch.distributed.run {options} \"$@\";", peer_python());
    let (torchrun, [_, [rank, _]]) =
        hold_at_step_3(&trial, || trial.command(&shell).stderr(Stdio::piped()).spawn().unwrap());
    kill_process(rank, Signal::KILL).unwrap();
    std::fs::remove_file(trial.path("hold")).unwrap();
    Ended::from(torchrun.wait_with_output().unwrap()).said(0, &["resumed from", "(step 2)"]);
    trial.outcome().assert_same_run(&finish(on_ranks(waiting_trial(), 2)));
}

struct Namespaces([String; 2]);

impl Drop for Namespaces {
    fn drop(&mut self) {
        self.0.iter().for_each(|name| drop(Command::new("ip").args(["netns", "delete", name]).status()));
    }
}

#[test]
#[ignore = "needs root and iproute2"]
fn ranks_in_two_network_namespaces_make_one_run() {
    let spaces = Namespaces([0, 1].map(|rank| format!("tidepool-{}-{rank}", std::process::id())));
    let ip = |arguments: String| {
        drop(Ended::from(Command::new("ip").args(arguments.split(' ')).output().unwrap()).succeeded())
    };
    spaces.0.iter().for_each(|name| ip(format!("netns add {name}")));
    ip(format!("-n {} link add wire type veth peer name wire netns {}", spaces.0[0], spaces.0[1]));
    for (name, host) in spaces.0.iter().zip(1..) {
        [format!("address add 192.0.2.{host}/24 dev wire"), "link set wire up".into(), "link set lo up".into()]
            .into_iter()
            .for_each(|change| ip(format!("-n {name} {change}")));
    }
    assert_same_as_supervised([0, 1].map(|rank| {
        format!(
            "export RANK={rank} WORLD_SIZE=2 LOCAL_RANK=0 MASTER_ADDR=192.0.2.1; set -- ip netns exec {} \"$@\";",
            spaces.0[rank]
        )
    }));
}
