//! The term that rewards uncertainty.

use tch::{Kind, Tensor};
use tidepool_config::{NoArgs, Registry};

use crate::arguments::{arguments, finite};
use crate::{Aggregator, Columns, Need, Needs};

/// A bonus that is subtracted from the loss.
pub trait EntropyLossFn: Send + Sync {
    /// What it reads. Without [`Need::Entropies`] it is switched off.
    fn needs(&self) -> Needs;

    /// This micro-batch's share of the bonus.
    fn bonus(&self, columns: &Columns, batch: &mut Aggregator<'_>) -> Tensor;
}

arguments! {
    struct Coefficient {
        entropy_coef: f64 = 0.0,
    }
}

struct Bonus {
    entropy_coef: f64,
    skips_experts: bool,
}

pub(crate) fn entropy_losses() -> Registry<Option<Box<dyn EntropyLossFn>>> {
    let mut registry = Registry::<Option<Box<dyn EntropyLossFn>>>::new("entropy loss");
    registry.register("none", |NoArgs| Ok(None));
    for (name, skips_experts) in [("default", false), ("mix", true)] {
        registry.register(name, move |Coefficient { entropy_coef }| {
            finite("entropy_coef", entropy_coef)?;
            Ok(Some(Box::new(Bonus { entropy_coef, skips_experts })))
        });
    }
    registry
}

impl EntropyLossFn for Bonus {
    fn needs(&self) -> Needs {
        if self.entropy_coef == 0.0 { Needs::new() } else { [Need::Entropies].into() }
    }

    fn bonus(&self, columns: &Columns, batch: &mut Aggregator<'_>) -> Tensor {
        let of = |rows: &mut Aggregator<'_>| rows.aggregate_as("entropy_loss", &columns.entropies) * self.entropy_coef;
        if !self.skips_experts {
            return of(batch);
        }
        batch
            .side(&columns.is_expert, false)
            .as_mut()
            .map_or_else(|| Tensor::zeros([], (Kind::Double, columns.mask.device())), of)
    }
}
