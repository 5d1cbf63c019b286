//! The families of models that ship. Each is one file, and one line here.

mod deepseek_v3;
mod gemma3;
mod glm4_moe;
mod gpt_oss;
mod granite;
mod granitemoe;
mod idefics3;
mod llama;
mod mistral;
mod nemotron_h;
mod olmo2;
mod olmo3;
mod phi3;
mod qwen2;
mod qwen2_5_vl;
mod qwen3;
mod qwen3_5;
mod qwen3_5_moe;
mod qwen3_moe;
mod qwen3_next;
mod qwen3_vl;
mod qwen_vision;
mod smollm3;

use tidepool_nn::Families;

/// All of them, under the `model_type` of their `config.json`.
pub fn builtin_families() -> Families {
    let mut families = Families::default();
    families
        .register::<deepseek_v3::DeepseekV3>("deepseek_v3")
        .register::<gemma3::Gemma3>("gemma3")
        .register::<gemma3::Gemma3>("gemma3_text")
        .register::<glm4_moe::Glm4Moe>("glm4_moe")
        .register::<gpt_oss::GptOss>("gpt_oss")
        .register::<granite::Granite>("granite")
        .register::<granitemoe::GraniteMoe>("granitemoe")
        .register::<idefics3::Idefics3>("idefics3")
        .register::<llama::Llama>("llama")
        .register::<mistral::Mistral>("mistral")
        .register::<nemotron_h::NemotronH>("nemotron_h")
        .register::<olmo2::Olmo2>("olmo2")
        .register::<olmo3::Olmo3>("olmo3")
        .register::<phi3::Phi3>("phi3")
        .register::<qwen2::Qwen2>("qwen2")
        .register::<qwen2_5_vl::Qwen2_5Vl>("qwen2_5_vl")
        .register::<qwen3::Qwen3>("qwen3")
        .register::<qwen3_5::Qwen3_5>("qwen3_5")
        .register::<qwen3_5::Qwen3_5>("qwen3_5_text")
        .register::<qwen3_5_moe::Qwen3_5Moe>("qwen3_5_moe")
        .register::<qwen3_5_moe::Qwen3_5Moe>("qwen3_5_moe_text")
        .register::<qwen3_moe::Qwen3Moe>("qwen3_moe")
        .register::<qwen3_next::Qwen3Next>("qwen3_next")
        .register::<qwen3_vl::Qwen3Vl>("qwen3_vl")
        .register::<smollm3::SmolLm3>("smollm3");
    families
}
