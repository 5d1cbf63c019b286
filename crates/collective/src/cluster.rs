//! The ranks of one launch, once they have met.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use tch::Device;
use tidepool_config::input_error;

use crate::c10d::{Gloo, Network, Store};
use crate::nccl::{self, Nccl};
use crate::team::Link;
use crate::{Backend, Launch, Seat, Team};

/// A store for the ranks of this machine. It listens on loopback only.
pub struct StoreServer {
    _store: Store,
    port: u16,
}

impl StoreServer {
    /// Starts one on a free port.
    pub fn start() -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot listen on loopback")?;
        let port = listener.local_addr()?.port();
        Ok(Self { _store: Store::open("127.0.0.1", port, Some(listener), Duration::from_secs(60))?, port })
    }

    /// How one of `ranks` reaches it.
    pub fn launch(&self, rank: usize, ranks: usize) -> Launch {
        let seat = Seat { rank, local_rank: rank, local_ranks: ranks };
        Launch { seat, ranks, host: "127.0.0.1".into(), port: self.port, is_store_served: true, attempt: String::new() }
    }
}

/// This rank's connection to the others.
pub struct Cluster {
    /// Which rank it is.
    pub launch: Launch,
    /// All the ranks, for plain data. One thread at a time may use it.
    pub everyone: Team,
    store: Store,
    network: Network,
    timeout: Duration,
    is_abandoned: Arc<AtomicBool>,
}

impl Cluster {
    /// Waits for every rank. That, and every collective, fails after `timeout`.
    pub fn join(launch: Launch, timeout: Duration) -> Result<Self> {
        let Launch { seat: Seat { rank, .. }, ranks, ref host, port, .. } = launch;
        let addresses = (host.as_str(), port).to_socket_addrs();
        let address = addresses.ok().and_then(|all| all.min_by_key(SocketAddr::is_ipv6));
        let address = address.ok_or_else(|| input_error!("cannot find the host {host:?}; check MASTER_ADDR"))?;
        let any = if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        // A machine's own name may stand for a loopback address, although other machines reach it by that name.
        let is_local = address.ip().is_loopback() && (host == "localhost" || host.parse::<std::net::IpAddr>().is_ok());
        let listener = (rank == 0 && !launch.is_store_served)
            .then(|| TcpListener::bind((if is_local { address.ip() } else { any }, port)))
            .transpose()
            .map_err(|error| input_error!("cannot listen on port {port}: {error}; set MASTER_PORT to a free one"))?;
        let store = Store::open(&address.ip().to_string(), port, listener, timeout)
            .with_context(|| format!("cannot reach the store at {host}:{port}"))?;
        let network = match std::env::var("GLOO_SOCKET_IFNAME") {
            Ok(names) if !names.is_empty() && !is_local => {
                Network::Interface(names.split(',').next().unwrap_or_default().into())
            }
            _ if address.ip().is_loopback() && (is_local || launch.seat.local_ranks == ranks) => {
                Network::Address(address.ip().to_string())
            }
            _ if address.ip().is_loopback() => {
                return Err(input_error!(
                    "here {host:?} stands for {}, which other machines cannot reach; set GLOO_SOCKET_IFNAME to the interface that they can",
                    address.ip()
                ));
            }
            _ => {
                // This sends nothing. It only asks which of our addresses leads there.
                let probe = UdpSocket::bind((any, 0))?;
                Network::Address(probe.connect(address).and_then(|()| probe.local_addr())?.ip().to_string())
            }
        };
        let everyone = Team::new("everyone", 0..ranks, rank);
        let cluster = Self { launch, everyone, store, network, timeout, is_abandoned: Arc::default() };
        cluster.connect(&cluster.everyone, Device::Cpu)?;
        Ok(cluster)
    }

    /// Lets `team` work on tensors of `device`. Its members must connect their teams in the same order.
    pub fn connect(&self, team: &Team, device: Device) -> Result<()> {
        let (name, place) = (format!("tidepool/{}/{}", self.launch.attempt, team.key()), (team.index(), team.size()));
        let link = |backend: Box<dyn Backend>| Link::new(backend, self.timeout, self.is_abandoned.clone());
        let open = || {
            let gloo = link(Box::new(Gloo::open(&self.store, &name, place, &self.network, self.timeout)?));
            let Device::Cuda(gpu) = device else { return Ok(gloo) };
            let id = if team.index() == 0 { nccl::new_id()? } else { Vec::new() };
            let id = team.over(gloo).exchange("start NCCL", &id)?.swap_remove(0);
            let (sender, opened) = std::sync::mpsc::channel();
            std::thread::Builder::new().name("nccl".into()).spawn(move || sender.send(Nccl::open(&id, place, gpu)))?;
            anyhow::Ok(link(Box::new(opened.recv_timeout(self.timeout).context("NCCL did not start in time")??)))
        };
        team.attach(open().with_context(|| format!("cannot connect {team}; check that each of them has started"))?);
        Ok(())
    }

    /// Makes every collective of this rank fail at once, so that its threads can end.
    pub fn abandon(&self) {
        self.is_abandoned.store(true, Ordering::Relaxed);
    }
}
