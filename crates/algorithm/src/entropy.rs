//! The term that rewards uncertainty.

use serde::{Deserialize, Serialize};
use tch::Tensor;
use tidepool_config::Registry;

use crate::loss::{LossTerm, OptionalTerm, optional_terms, require};
use crate::{Aggregator, Columns, Inputs};

pub(crate) fn entropy_losses() -> Registry<OptionalTerm> {
    let mut registry = optional_terms("entropy loss");
    registry.register("default", |bonus: EntropyBonus| {
        require("entropy_coef", bonus.entropy_coef, true, "a finite number")?;
        Ok((bonus.entropy_coef != 0.0).then(|| Box::new(bonus) as _))
    });
    registry
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct EntropyBonus {
    entropy_coef: f64,
}

impl LossTerm for EntropyBonus {
    fn inputs(&self) -> Inputs {
        Inputs { entropies: true, zero_advantages: true, ..Inputs::default() }
    }

    fn evaluate(&self, columns: &Columns, aggregator: &Aggregator<'_>, _: &mut Vec<(&'static str, Tensor)>) -> Tensor {
        aggregator.aggregate(columns.entropies.as_ref().expect("declared in `inputs`")) * -self.entropy_coef
    }
}
