//! The checks on an optimizer and its schedule. A setting that its other choices would ignore is an error.

use super::{number, require};
use crate::{AdamWArgs, Decay, Optimizer, OptimizerKind, ParameterGroup, SgdArgs};

impl AdamWArgs {
    /// Checks the ranges. An error's path is the argument's name.
    pub fn validate(&self) -> anyhow::Result<()> {
        self.validate_at(&str::to_owned)
    }

    fn validate_at(&self, at: &impl Fn(&str) -> String) -> anyhow::Result<()> {
        decay_rate(&at("betas[0]"), self.betas.0)?;
        decay_rate(&at("betas[1]"), self.betas.1)?;
        number(&at("eps"), self.eps, "above 0 in 32 bits", |eps| eps as f32 > 0.0)
    }
}

impl SgdArgs {
    /// Checks the range. An error's path is the argument's name.
    pub fn validate(&self) -> anyhow::Result<()> {
        decay_rate("momentum", self.momentum)
    }
}

fn decay_rate(path: &str, rate: f64) -> anyhow::Result<()> {
    number(path, rate, "at least 0 and below 1", |rate| (0.0..1.0).contains(&rate))
}

impl ParameterGroup {
    fn validate(&self, path: &str) -> anyhow::Result<()> {
        let selects = !self.roles.is_empty() || self.pattern.is_some();
        require(selects, path, "needs `roles` or a `pattern`, to say which parameters it takes")?;
        self.compiled_pattern().map_err(|error| error.within(path))?;
        number(&format!("{path}.lr_scale"), self.lr_scale, "0 or more", |scale| scale >= 0.0)?;
        if let Some(decay) = self.weight_decay {
            number(&format!("{path}.weight_decay"), decay, "0 or more", |decay| decay >= 0.0)?;
        }
        Ok(())
    }
}

impl Optimizer {
    pub(super) fn validate(&self, path: &str) -> anyhow::Result<()> {
        let at = |name: &str| format!("{path}.{name}");
        self.lr.map_or(Ok(()), |lr| number(&at("lr"), lr, "0 or more", |lr| lr >= 0.0))?;
        number(&at("weight_decay"), self.weight_decay, "0 or more", |decay| decay >= 0.0)?;
        number(&at("clip_grad_norm"), self.clip_grad_norm, "0 (no clipping) or more", |norm| norm >= 0.0)?;
        self.validate_rule(&at)?;
        for (index, group) in self.groups.iter().enumerate() {
            group.validate(&at(&format!("groups[{index}]")))?;
        }
        self.validate_schedule(&|name| at(&format!("schedule.{name}")))
    }

    fn validate_rule(&self, at: &impl Fn(&str) -> String) -> anyhow::Result<()> {
        let adamw = AdamWArgs { betas: self.betas, eps: self.eps };
        adamw.validate_at(at)?;
        decay_rate(&at("momentum"), self.momentum)?;

        let has_no_adamw_settings = adamw == AdamWArgs::default();
        let has_no_momentum = self.momentum == 0.0;
        if self.kind.is_adamw() {
            require(has_no_momentum, &at("momentum"), "is SGD's; AdamW takes `betas`")?;
            require(self.args.is_empty(), &at("args"), "AdamW takes `betas` and `eps` beside `kind`, not in `args`")
        } else if self.kind == OptimizerKind::SGD {
            require(has_no_adamw_settings, &at("kind"), "SGD has no `betas` or `eps`; it takes `momentum`")?;
            require(self.args.is_empty(), &at("args"), "SGD takes `momentum` beside `kind`, not in `args`")
        } else {
            let message = "`betas`, `eps` and `momentum` are for AdamW and SGD; any other optimizer takes `args`";
            require(has_no_adamw_settings && has_no_momentum, &at("kind"), message)
        }
    }

    fn validate_schedule(&self, at: &impl Fn(&str) -> String) -> anyhow::Result<()> {
        use Decay::{Constant, Cosine, Exponential, Linear, MinusSqrt, Wsd};

        let schedule = &self.schedule;
        for (name, share) in [
            ("warmup_ratio", schedule.warmup_ratio),
            ("init_lr_ratio", Some(schedule.init_lr_ratio)),
            ("min_lr_ratio", Some(schedule.min_lr_ratio)),
            ("wsd_stable_ratio", schedule.wsd_stable_ratio),
        ] {
            share.map_or(Ok(()), |share| {
                number(&at(name), share, "from 0 to 1", |share| (0.0..=1.0).contains(&share))
            })?;
        }
        schedule
            .num_cycles
            .map_or(Ok(()), |cycles| number(&at("num_cycles"), cycles, "above 0", |cycles| cycles > 0.0))?;
        if let Some(end) = schedule.end_weight_decay {
            number(&at("end_weight_decay"), end, "at least `weight_decay`", |end| end >= self.weight_decay)?;
        }
        let is_wsd = schedule.decay == Wsd;
        let rises = schedule.weight_decay_rise != Constant;
        let wsd_lengths = [schedule.wsd_decay_steps.is_some(), schedule.wsd_stable_ratio.is_some()];
        let has_warmup = schedule.warmup_steps.is_some() || schedule.warmup_ratio.is_some();
        let rules = [
            (
                schedule.warmup_steps.is_none() || schedule.warmup_ratio.is_none(),
                "warmup_ratio",
                "`warmup_steps` is set too; remove one",
            ),
            (has_warmup || schedule.init_lr_ratio == 0.0, "init_lr_ratio", "needs `warmup_steps` or `warmup_ratio`"),
            (
                schedule.decay_steps.is_none_or(|end| end > schedule.warmup_steps.unwrap_or(0)),
                "decay_steps",
                "must be above 0, and above `warmup_steps`",
            ),
            (
                ![Exponential, MinusSqrt].contains(&schedule.decay),
                "decay",
                "is a shape for `wsd_decay`; use Constant, Linear, Cosine, InverseSquareRoot or Wsd",
            ),
            (
                !is_wsd || wsd_lengths[0] != wsd_lengths[1],
                "decay",
                "`Wsd` needs one of `wsd_decay_steps` and `wsd_stable_ratio`",
            ),
            (
                is_wsd || (wsd_lengths == [false; 2] && schedule.wsd_decay.is_none()),
                "decay",
                "must be `Wsd` for the `wsd_` settings to apply",
            ),
            (
                schedule.wsd_decay.is_none_or(|shape| [Linear, Cosine, Exponential, MinusSqrt].contains(&shape)),
                "wsd_decay",
                "must be Linear, Cosine, Exponential or MinusSqrt",
            ),
            (
                schedule.num_cycles.is_none() || schedule.wsd_decay.unwrap_or(schedule.decay) == Cosine,
                "num_cycles",
                "applies only to a `Cosine`",
            ),
            (
                [Constant, Linear, Cosine].contains(&schedule.weight_decay_rise),
                "weight_decay_rise",
                "must be Constant, Linear or Cosine",
            ),
            (!rises || schedule.end_weight_decay.is_some(), "weight_decay_rise", "needs `end_weight_decay`"),
            (
                rises || schedule.end_weight_decay.is_none_or(|end| end == self.weight_decay),
                "end_weight_decay",
                "needs a `weight_decay_rise` of Linear or Cosine",
            ),
            (schedule.weight_decay_steps != Some(0), "weight_decay_steps", "must be at least 1"),
        ];
        rules.into_iter().try_for_each(|(holds, name, message)| require(holds, &at(name), message))
    }
}
