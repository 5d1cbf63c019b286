//! The ranks of one launch, once they have met.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tch::Device;
use tidepool_config::input_error;

use crate::c10d::{Gloo, Network, Store};
use crate::health::Health;
use crate::nccl::{self, Nccl};
use crate::process_group::Link;
use crate::{Launch, ProcessGroup, Rank};

/// A store for the ranks of this machine. It listens on loopback only.
pub struct StoreServer {
    _store: Store,
    port: u16,
}

impl StoreServer {
    /// Starts a store on a free port.
    pub fn start() -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot listen on loopback")?;
        let port = listener.local_addr()?.port();
        Ok(Self { _store: Store::open("127.0.0.1", port, Some(listener), Duration::from_secs(60))?, port })
    }

    /// The launch by which one of `ranks` reaches this store.
    pub fn launch(&self, rank: usize, ranks: usize) -> Launch {
        let own_rank = Rank { rank, local_rank: rank, local_ranks: ranks, own_cores: None };
        Launch {
            own_rank,
            ranks,
            host: "127.0.0.1".into(),
            port: self.port,
            is_store_served: true,
            attempt: String::new(),
        }
    }
}

/// This rank's connection to the others.
pub struct Cluster {
    /// Which rank this process is, and where it met the others.
    pub launch: Launch,
    /// All the ranks, for plain data. One thread at a time may use it.
    pub everyone: ProcessGroup,
    store: Store,
    network: Network,
    health: Arc<Health>,
}

impl Cluster {
    /// Waits for every rank. That, and every collective, fails after `timeout`.
    pub fn join(launch: Launch, timeout: Duration) -> Result<Self> {
        let Launch { own_rank: Rank { rank, .. }, ranks, ref host, port, .. } = launch;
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
            _ if address.ip().is_loopback() && (is_local || launch.own_rank.local_ranks == ranks) => {
                Network::Address(address.ip().to_string())
            }
            _ if address.ip().is_loopback() => {
                return Err(input_error!(
                    "here {host:?} stands for {}, which other machines cannot reach; \
                     set GLOO_SOCKET_IFNAME to the interface that they can",
                    address.ip()
                ));
            }
            _ => {
                // This sends nothing. It only asks which of our addresses leads there.
                let probe = UdpSocket::bind((any, 0))?;
                Network::Address(probe.connect(address).and_then(|()| probe.local_addr())?.ip().to_string())
            }
        };
        let everyone = ProcessGroup::new("everyone", 0..ranks, rank);
        let cluster = Self { launch, everyone, store, network, health: Arc::new(Health::new(timeout)) };
        cluster.connect(&cluster.everyone, Device::Cpu)?;
        Ok(cluster)
    }

    /// Lets `process_group` work on tensors of `device`. Its members must connect their process groups in the same
    /// order.
    pub fn connect(&self, process_group: &ProcessGroup, device: Device) -> Result<()> {
        let link = self.open_link(process_group, device);
        process_group.attach(
            link.with_context(|| format!("cannot connect {process_group}; check that each of them has started"))?,
        );
        Ok(())
    }

    /// Fails if a collective on a GPU has. All that the GPU has computed since then is undefined.
    ///
    /// The host does not wait for those collectives, so call this after reading from the GPU and before relying on it.
    pub fn check(&self) -> Result<()> {
        self.health.check()
    }

    /// Makes every collective of this rank fail at once, so that its threads can end.
    pub fn abandon(&self) {
        self.health.abandon();
    }

    fn open_link(&self, process_group: &ProcessGroup, device: Device) -> Result<Link> {
        let name = format!("tidepool/{}/{}", self.launch.attempt, process_group.key());
        let index = process_group.index();
        let size = process_group.size();
        let gloo = Link::new(Gloo::open(&self.store, &name, index, size, &self.network, self.health.clone())?);
        let Device::Cuda(gpu) = device else { return Ok(gloo) };

        let own_id = if process_group.index() == 0 { nccl::new_id()? } else { Vec::new() };
        let id = process_group.over(gloo).exchange("start NCCL", &own_id)?.swap_remove(0);
        // NCCL waits for a missing member for ever, so a thread that can be left behind does the waiting.
        let (sender, opened) = std::sync::mpsc::channel();
        let health = self.health.clone();
        let open = move || drop(sender.send(Nccl::open(&id, index, size, gpu, health)));
        std::thread::Builder::new().name("nccl".into()).spawn(open)?;
        Ok(Link::new(opened.recv_timeout(self.health.timeout).context("NCCL did not start in time")??))
    }
}
