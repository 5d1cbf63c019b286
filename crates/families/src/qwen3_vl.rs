//! Qwen3-VL: Qwen3 with a rope over three axes. Some of its encoder's blocks also feed the text model's first layers.

use anyhow::Result;
use serde_json::json;
use tidepool_nn::{ConfigFile, Encoder, Family, Graph, Outline, Value};

use crate::qwen_vision::{Tower, within_vision_model};
use crate::qwen3::Qwen3;

pub struct Qwen3Vl {
    text: Qwen3,
}

impl Family for Qwen3Vl {
    fn read(config: &mut ConfigFile) -> Result<Self> {
        config.enter_text_model("qwen3")?;
        config.assume(json!({ "max_position_embeddings": 128_000, "rope_theta": 5e5 }));
        Ok(Self { text: Qwen3::read(config)? })
    }

    fn outline(&self) -> Outline {
        within_vision_model(self.text.outline())
    }

    fn layer(&self, index: usize, graph: &mut Graph, input: Value) -> Value {
        self.text.layer(index, graph, input)
    }

    fn head(&self, graph: &mut Graph, input: Value) -> Value {
        self.text.head(graph, input)
    }

    fn encoder(&self, config: &mut ConfigFile) -> Result<Option<Encoder>> {
        let Some(vision) = config.vision_config()? else { return Ok(None) };
        let tower = Tower {
            usual_image_token_id: 151_655,
            usual_rope_sections: [24, 20, 20],
            deepstack_blocks: vision.stored("deepstack_visual_indexes")?.unwrap_or(vec![8, 16, 24]),
        };
        tower.describe(config, vision).map(Some)
    }
}
