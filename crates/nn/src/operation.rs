//! The trait of the operations that layers are made of.
//!
//! Every value in a graph is a matrix with a row for each token.

use std::fmt::Debug;

use anyhow::Result;
use tch::{Kind, Tensor};
use tidepool_collective::ProcessGroup;
use tidepool_kernels::{Kernels, RecurrentShape};

use crate::adapter::Adapters;
use crate::mixer::Mixer;
use crate::routing::{ExpertCounts, LayerContext};

pub(crate) const F32_BYTES: u64 = size_of::<f32>() as u64;

/// One step of a layer. Only [`forward`](Self::forward) has to be written.
///
/// It takes each token alone: the rows of its inputs may belong to any sequences, in any order.
pub trait Operation: Debug + Send + Sync + 'static {
    /// Computes the output, without changing an input. The output is converted to the precision of its [`Shape`].
    fn forward(&self, call: &mut Call<'_>) -> Result<Tensor>;

    /// The shape of the output. By default it is that of the first input.
    fn output(&self, inputs: &[Shape]) -> Shape {
        inputs[0]
    }

    /// Adds to the gradients of the parameters, and returns the gradient of each input.
    ///
    /// By default autograd finds them, from a second run of [`forward`](Self::forward).
    fn backward(&self, call: &Call<'_>, gradients: &mut Gradients) -> Result<Vec<Tensor>> {
        backward_by_autograd(self, call, gradients)
    }

    /// What [`backward`](Self::backward) needs of the forward pass. By default that is the inputs.
    fn keeps(&self) -> Keeps {
        Keeps::INPUTS
    }

    /// Whether the output is so cheap that a backward pass which needs it should compute it again, and not keep it.
    fn is_recomputed(&self) -> bool {
        false
    }

    /// The memory that it takes beside its inputs, its output and their gradients.
    ///
    /// By default it may make 6 f32 temporaries of its widest value going forward, and 12 going backward.
    fn cost(&self, inputs: &[Shape], compute: &Compute) -> Cost {
        let shapes = inputs.iter().copied().chain([self.output(inputs)]);
        let widest_bytes = shapes.map(|shape| shape.own_width(compute) * F32_BYTES).max().unwrap_or(0);
        Cost::per_token(6 * widest_bytes, 12 * widest_bytes)
    }

    /// Replaces parameters by the form in which they are used, once for many calls. It may only add constants to them,
    /// since their gradients are not adjusted.
    fn prepare(&self, _parameters: &mut [Tensor]) {}

    /// Computes `stream + update` and the output for that input, if one kernel does both. It is asked when its only
    /// input is a residual addition.
    fn forward_with_add(&self, _call: &Call<'_>, _stream: &Tensor, _update: &Tensor) -> Option<(Tensor, Tensor)> {
        None
    }

    /// Whether its backward pass may be given one rank's share of a gradient, so that the ranks sum their shares later.
    /// It must then pass no collective.
    fn takes_partial_gradient(&self) -> bool {
        false
    }

    /// Whether ranks split its work within it, and sum their outputs. Each gradient that it finds is then one rank's
    /// share, unless that is of a parameter that is split.
    fn splits_within(&self) -> bool {
        false
    }

    /// What it needs of its caller, if it attends.
    fn mixer(&self) -> Option<&Mixer> {
        None
    }

    /// Its heads on all ranks together, if it carries a state from token to token.
    fn recurrence(&self) -> Option<RecurrentShape> {
        None
    }

    /// How many experts it has, if it routes tokens among some.
    fn expert_counts(&self) -> Option<ExpertCounts> {
        None
    }
}

/// The type of a value's elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// f32, as the residual stream is.
    Float,
    /// That of the model's weights.
    Compute,
    /// That of the weights on one rank, and f32 where several ranks have summed it.
    Summed,
}

/// What is known of a value before any token is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Shape {
    /// Its numbers for each token, on all ranks together.
    pub width: i64,
    /// Their type.
    pub precision: Precision,
    /// Whether tensor parallelism gives each rank a share of its columns. Otherwise every rank has them all.
    pub is_split: bool,
}

impl Shape {
    /// That of a value which every rank has whole.
    pub fn new(width: i64, precision: Precision) -> Self {
        Self { width, precision, is_split: false }
    }

    /// How many columns this rank has.
    pub fn own_width(&self, compute: &Compute) -> u64 {
        self.width as u64 / if self.is_split { compute.process_group.size() as u64 } else { 1 }
    }

    pub(crate) fn kind(&self, compute: &Compute) -> Kind {
        match self.precision {
            Precision::Compute => compute.kind,
            Precision::Summed if compute.process_group.is_alone() => compute.kind,
            Precision::Float | Precision::Summed => Kind::Float,
        }
    }

    pub(crate) fn bytes_per_token(&self, compute: &Compute) -> u64 {
        self.own_width(compute) * self.kind(compute).elt_size_in_bytes() as u64
    }
}

/// What an operation's backward pass needs of its forward pass.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Keeps {
    /// Whether it reads [`Call::inputs`].
    pub inputs: bool,
    /// Whether it reads [`Call::output`].
    pub output: bool,
    /// How many tensors of its own the forward pass leaves in [`Call::saved`].
    pub saved: usize,
}

impl Keeps {
    /// It needs only the gradient of the output.
    pub const NOTHING: Self = Self { inputs: false, output: false, saved: 0 };
    /// It needs the inputs too.
    pub const INPUTS: Self = Self { inputs: true, ..Self::NOTHING };
}

/// The bytes that an operation takes on one rank. The plan counts on them, so they are upper bounds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cost {
    /// The temporaries of the forward pass, for each token.
    pub forward_bytes: u64,
    /// The temporaries of the backward pass, for each token.
    pub backward_bytes: u64,
    /// What it leaves in [`Call::saved`], for each token.
    pub saved_bytes: u64,
    /// What [`Operation::prepare`] makes, in all.
    pub prepared_bytes: u64,
    /// The temporaries of the backward pass that do not grow with the tokens.
    pub fixed_backward_bytes: u64,
}

impl Cost {
    /// That of an operation with these temporaries, which saves and prepares nothing.
    pub fn per_token(forward_bytes: u64, backward_bytes: u64) -> Self {
        Self { forward_bytes, backward_bytes, ..Self::default() }
    }
}

/// How and where a network computes.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Compute {
    /// The type of its weights and matrix products.
    pub kind: Kind,
    /// Whether it runs on a GPU.
    pub is_on_gpu: bool,
    /// The fast paths that it takes there.
    pub kernels: Kernels,
    /// The ranks that split its tensors.
    pub process_group: ProcessGroup,
    /// The rank of its LoRA adapters, or 0.
    pub adapter_rank: usize,
    /// Whether the matrices of its projections and experts may be quantised.
    pub is_quantised: bool,
}

impl Compute {
    /// The bytes of one weight.
    pub fn element_bytes(&self) -> u64 {
        self.kind.elt_size_in_bytes() as u64
    }
}

/// What an operation works on.
#[non_exhaustive]
pub struct Call<'a> {
    /// Its inputs, each [tokens, width]. A backward pass has them only if it [keeps](Keeps) them.
    pub inputs: Vec<Tensor>,
    /// This rank's parts of its parameters, in the order in which the graph was given them.
    pub parameters: &'a [Tensor],
    /// How the network computes.
    pub compute: &'a Compute,
    /// In a backward pass that keeps it, the output.
    pub output: Option<Tensor>,
    /// What its forward pass leaves for its backward pass.
    pub saved: Vec<Tensor>,
    /// Those of each parameter.
    pub(crate) adapters: &'a [Adapters],
    pub(crate) context: LayerContext<'a>,
}

/// The gradients that a backward pass reads and adds to.
#[derive(Debug)]
#[non_exhaustive]
pub struct Gradients {
    /// That of the output, in f32 or in the type of the weights. It must not be changed.
    pub output: Tensor,
    /// That of each parameter in f32, or None if this rank is not to add to it.
    pub parameters: Vec<Option<Tensor>>,
    /// Those of each parameter's adapters, if they are trained on this rank.
    pub(crate) adapters: Vec<Adapters>,
    /// The f32 gradient that later operations have given the first input. An operation may take it and add to it in
    /// place, and must then return it.
    pub(crate) running_total: Option<Tensor>,
}

fn backward_by_autograd<O: Operation + ?Sized>(
    operation: &O,
    call: &Call<'_>,
    gradients: &mut Gradients,
) -> Result<Vec<Tensor>> {
    let as_leaves = |tensors: &[Tensor]| Vec::from_iter(tensors.iter().map(|one| one.detach().set_requires_grad(true)));
    let inputs = as_leaves(&call.inputs);
    let parameters = as_leaves(call.parameters);
    let leaves = Vec::from_iter(inputs.iter().chain(&parameters));

    let mut found = tch::with_grad(|| {
        let inputs = inputs.iter().map(Tensor::shallow_clone).collect();
        let mut again = Call { inputs, parameters: &parameters, output: None, saved: Vec::new(), ..*call };
        // The gradient of this sum with respect to the output is the one that was given.
        let total = (operation.forward(&mut again)? * &gradients.output).sum(Kind::Float);
        anyhow::Ok(Tensor::f_run_backward(&[total], &leaves, false, false)?)
    })?;

    let of_parameters = found.split_off(inputs.len());
    for (total, gradient) in gradients.parameters.iter_mut().zip(of_parameters) {
        if let Some(total) = total {
            *total += gradient;
        }
    }
    Ok(found)
}
