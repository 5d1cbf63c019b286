//! Muon for the layers' matrices, with AdamW for the rest:
//! `policy: (optimizer: (groups: [(roles: ["matrix"], kind: Muon)]))`.

use serde::{Deserialize, Serialize};
use tidepool::Library;
use tidepool::anyhow::{Result, ensure};
use tidepool::optimizer::*;
use tidepool::tch::Tensor;

/// The coefficients of the Newton-Schulz iteration, which takes every singular value close to 1.
const COEFFICIENTS: [f64; 3] = [3.4445, -4.7750, 2.0315];

/// Nesterov momentum, with each matrix's step made nearly orthogonal.
#[derive(Serialize, Deserialize)]
#[serde(default)]
struct Muon {
    momentum: f64,
    /// The number of Newton-Schulz iterations.
    ns_steps: u32,
}

impl Default for Muon {
    fn default() -> Self {
        Self { momentum: 0.95, ns_steps: 5 }
    }
}

impl UpdateRule for Muon {
    fn state(&self, parameter: &ParameterInfo) -> Result<Vec<StateTensor>> {
        ensure!(parameter.shape.len() == 2, "it is not a matrix; give Muon a group with `roles: [\"matrix\"]`");
        Ok(vec![StateTensor::like_parameter("momentum_buffer")])
    }

    fn needs_whole(&self, _: &ParameterInfo) -> bool {
        true
    }

    /// An iteration holds a product of the weights' size and two squares of their shorter side. A product may also
    /// copy an operand.
    fn scratch_bytes(&self, shape: &[i64]) -> u64 {
        let shorter_side = shape[0].min(shape[1]);
        2 * (shape[0] * shape[1] + shorter_side * shorter_side) as u64 * size_of::<f32>() as u64
    }

    fn flops(&self, shape: &[i64]) -> u64 {
        let shorter_side = shape[0].min(shape[1]);
        u64::from(self.ns_steps) * (2 * shorter_side * (2 * shape[0] * shape[1] + shorter_side * shorter_side)) as u64
    }

    fn update(&self, update: ParameterUpdate<'_>) -> Result<()> {
        let ParameterUpdate { lr, weight_decay, .. } = update;
        let UpdateTensors { mut weights, mut gradient, mut state, .. } = update.tensors()?;
        let velocity = &mut state[0];
        let _ = velocity.lerp_(&gradient, 1.0 - self.momentum);
        let _ = gradient.lerp_(velocity, self.momentum);

        let (rows, columns) = weights.size2()?;
        // The iteration squares the matrix, which is cheapest along its shorter side.
        let mut step =
            if rows > columns { self.orthogonalize(gradient.tr()).tr() } else { self.orthogonalize(gradient) };
        // This gives the step the size of a usual step of AdamW, so that one learning rate suits both.
        step *= lr * 0.2 * (rows.max(columns) as f64).sqrt();
        weights *= 1.0 - lr * weight_decay;
        weights -= step;
        Ok(())
    }
}

impl Muon {
    fn orthogonalize(&self, mut matrix: Tensor) -> Tensor {
        let [a, b, c] = COEFFICIENTS;
        matrix /= matrix.norm() + 1e-7;
        for _ in 0..self.ns_steps {
            let gram = matrix.matmul(&matrix.tr());
            let mut polynomial = gram.matmul(&gram);
            polynomial *= c / b;
            polynomial += gram;
            polynomial *= b;
            let product = polynomial.matmul(&matrix);
            matrix *= a;
            matrix += product;
        }
        matrix
    }
}

/// Lets configs name it.
pub fn register(library: &mut Library) {
    library.optimizers.register("Muon", |muon: Muon| {
        ensure!((0.0..1.0).contains(&muon.momentum), "`momentum` must be at least 0 and below 1");
        ensure!((1..=100).contains(&muon.ns_steps), "`ns_steps` must be from 1 to 100");
        Ok(Box::new(muon))
    });
}

fn main() -> std::process::ExitCode {
    let mut library = Library::default();
    register(&mut library);
    tidepool::main(&library)
}
