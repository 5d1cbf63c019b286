//! Adds adapters to the weights that they adapt.

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use crate::lora::{DOWN, PEFT_PREFIX, UP};
use crate::{Lora, Origin, Parameter};

impl Origin {
    /// The stored `parameter` in f32, with its adapter added if `lora` gives it one.
    pub fn read_merged(&self, parameter: &Parameter, lora: Option<&Lora>) -> Result<Tensor> {
        let read = |name: String, shape: &[i64]| {
            let mut tensor = Tensor::empty(shape, (Kind::Float, Device::Cpu));
            self.fill(&Parameter { name, shape: shape.into(), offset: 0 }, &mut tensor).map(|()| tensor)
        };
        let mut weight = read(parameter.name.clone(), &parameter.shape)?;
        if let Some((lora, module)) = lora.zip(parameter.name.strip_suffix(".weight"))
            && lora.modules.contains(module)
        {
            let down = read(format!("{PEFT_PREFIX}{module}.{DOWN}"), &[lora.rank as i64, parameter.shape[1]])?;
            let up = read(format!("{PEFT_PREFIX}{module}.{UP}"), &[parameter.shape[0], lora.rank as i64])?;
            weight += (up * lora.scale()).mm(&down);
        }
        Ok(weight)
    }
}
