//! The API keys of the episodes that are open.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};

use crate::service::Service;

/// The service of each open episode, by its key. Only the key says which episode a call belongs to.
#[derive(Clone, Default)]
pub struct EpisodeKeys(Arc<Mutex<HashMap<String, Service>>>);

/// The key of one episode. It stops working when this is dropped.
pub struct EpisodeKey {
    text: String,
    keys: EpisodeKeys,
}

impl EpisodeKeys {
    /// Makes a key that cannot be guessed, and that leads to `service`.
    pub(super) fn issue(&self, service: Service) -> Result<EpisodeKey> {
        let mut bytes = [0; size_of::<u128>()];
        File::open("/dev/urandom").and_then(|mut source| source.read_exact(&mut bytes)).context("cannot make a key")?;
        let text = format!("episode-{:032x}", u128::from_ne_bytes(bytes));
        self.services().insert(text.clone(), service);
        Ok(EpisodeKey { text, keys: self.clone() })
    }

    pub(crate) fn service_of(&self, key: &str) -> Option<Service> {
        self.services().get(key).cloned()
    }

    fn services(&self) -> MutexGuard<'_, HashMap<String, Service>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl EpisodeKey {
    /// What a client sends as its bearer token.
    pub fn as_str(&self) -> &str {
        &self.text
    }
}

impl Drop for EpisodeKey {
    fn drop(&mut self) {
        self.keys.services().remove(&self.text);
    }
}
