//! What a launcher says of this process.

use anyhow::Result;
use tidepool_config::input_error;

/// A process's place among the ranks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rank {
    /// Its number among all the ranks.
    pub rank: usize,
    /// Its number among the ranks of its machine.
    pub local_rank: usize,
    /// How many ranks its machine has.
    pub local_ranks: usize,
    /// How many cores the launcher has set aside for this rank alone, if it has.
    pub own_cores: Option<usize>,
}

impl Rank {
    /// How many of the `visible` cores are this rank's to use.
    pub fn share_of_cores(&self, visible: usize) -> usize {
        self.own_cores.map_or(visible / self.local_ranks, |own| own.min(visible))
    }
}

/// The default is the rank of a run that has only one.
impl Default for Rank {
    fn default() -> Self {
        Self { rank: 0, local_rank: 0, local_ranks: 1, own_cores: None }
    }
}

/// One of several ranks, and where it meets the others.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Launch {
    /// Which rank this process is.
    pub own_rank: Rank,
    /// How many ranks there are.
    pub ranks: usize,
    /// The host of the store where the ranks meet.
    pub host: String,
    /// The store's port.
    pub port: u16,
    /// Whether the launcher serves the store. Otherwise rank 0 does.
    pub is_store_served: bool,
    /// Keeps this launch's keys apart from those of an earlier one in the same store.
    pub attempt: String,
}

impl Launch {
    /// The launch that torchrun or Slurm describes. None if this process is the only rank.
    pub fn from_environment() -> Result<Option<Self>> {
        Self::from_variables(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
    }

    /// Like [`Launch::from_environment`], where `variable` stands for the environment.
    pub fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let number = |name: &str| {
            let parse = |text: String| {
                text.parse::<usize>().map_err(|_| input_error!("{name} is {text:?}, which is no number"))
            };
            variable(name).map(parse).transpose()
        };
        let is_slurm = variable("RANK").is_none();
        let [rank, size, local] = if is_slurm {
            // A batch script has SLURM_NTASKS too, but only srun starts the ranks and sets this.
            ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"]
        } else {
            ["RANK", "WORLD_SIZE", "LOCAL_RANK"]
        };
        let (Some(own), Some(ranks @ 2..)) = (number(rank)?, number(size)?) else { return Ok(None) };
        if own >= ranks {
            return Err(input_error!("{rank} is {own}, but {size} is only {ranks}"));
        }
        let local_rank = number(local)?.unwrap_or(0);
        let per_node = variable("SLURM_STEP_TASKS_PER_NODE").filter(|_| is_slurm).and_then(|list| most_tasks(&list));
        let local_ranks = number("LOCAL_WORLD_SIZE")?.or(per_node).unwrap_or(1).max(local_rank + 1);
        let first_node =
            || variable("SLURM_STEP_NODELIST").or(variable("SLURM_JOB_NODELIST")).map(|list| first_host(&list));
        let host = variable("MASTER_ADDR").or_else(first_node);
        let host =
            host.ok_or_else(|| input_error!("{size} is {ranks}, but MASTER_ADDR does not name rank 0's machine"))?;
        let slurm_port = slurm_port(number("SLURM_JOB_ID")?, number("SLURM_STEP_ID")?);
        let port = number("MASTER_PORT")?.unwrap_or(slurm_port);
        // Under torchrun, Slurm's task is torchrun itself, and its cores are for all the machine's ranks.
        let own_cores = if is_slurm { number("SLURM_CPUS_PER_TASK")? } else { None };
        Ok(Some(Self {
            own_rank: Rank { rank: own, local_rank, local_ranks, own_cores },
            ranks,
            host,
            port: port.try_into().map_err(|_| input_error!("MASTER_PORT is {port}, which is no port"))?,
            is_store_served: variable("TORCHELASTIC_USE_AGENT_STORE").as_deref() == Some("True"),
            attempt: variable("TORCHELASTIC_RESTART_COUNT").unwrap_or_default(),
        }))
    }

    /// Where the ranks meet. No other run has it at the same time.
    pub fn store_address(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }

    /// The variables that describe this launch to another process.
    pub fn variables(&self) -> [(&'static str, String); 8] {
        [
            ("RANK", self.own_rank.rank.to_string()),
            ("WORLD_SIZE", self.ranks.to_string()),
            ("LOCAL_RANK", self.own_rank.local_rank.to_string()),
            ("LOCAL_WORLD_SIZE", self.own_rank.local_ranks.to_string()),
            ("MASTER_ADDR", self.host.clone()),
            ("MASTER_PORT", self.port.to_string()),
            ("TORCHELASTIC_USE_AGENT_STORE", if self.is_store_served { "True" } else { "False" }.into()),
            ("TORCHELASTIC_RESTART_COUNT", self.attempt.clone()),
        ]
    }
}

/// Jobs that share a node get different ports, and so do the steps of one job.
fn slurm_port(job: Option<usize>, step: Option<usize>) -> usize {
    const FIRST_PORT: usize = 20_000;
    const NUM_PORTS: usize = 10_000;
    // Prime to the number of ports, and large, so that a job's steps keep clear of the jobs that follow it.
    const STEP_STRIDE: usize = 1_009;
    // Outside Slurm this gives torchrun's default, 29500.
    let job = job.unwrap_or(9_500);
    FIRST_PORT + (job % NUM_PORTS + step.unwrap_or(0) % NUM_PORTS * STEP_STRIDE) % NUM_PORTS
}

/// The largest count in a Slurm list such as `8(x2),4`.
fn most_tasks(list: &str) -> Option<usize> {
    list.split(',').filter_map(|entry| entry.split('(').next()?.parse().ok()).max()
}

/// The first host in a Slurm list such as `gpu[07-09,12]-ib,login`.
fn first_host(list: &str) -> String {
    let mut host = String::new();
    let mut in_brackets = false;
    let mut is_skipping = false;
    for character in list.chars() {
        match character {
            '[' | ']' => {
                in_brackets = character == '[';
                is_skipping = false;
            }
            ',' if !in_brackets => break,
            ',' | '-' if in_brackets => is_skipping = true,
            _ if is_skipping => {}
            _ => host.push(character),
        }
    }
    host
}
