//! All that a family says of a model, apart from its graphs.

/// A model's sizes, its embeddings and output weights, and the names that its files give things.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Outline {
    /// The rows of the embeddings.
    pub vocab_size: i64,
    /// The width of the residual stream.
    pub hidden_size: i64,
    /// The number of layers.
    pub num_hidden_layers: usize,
    /// The longest sequence that it takes, if its ropes do not say.
    pub max_positions: Option<usize>,
    /// Whether the output weights are the embeddings.
    pub tie_word_embeddings: bool,
    /// The token whose embedding is not trained by being looked up. A negative one counts from the end.
    pub pad_token_id: Option<i64>,
    /// The factor on the embeddings.
    pub embedding_scale: f64,
    /// What the logits are divided by.
    pub logit_divisor: f64,
    /// If there is one, logits become `cap * tanh(logit / cap)`, after that division.
    pub logit_cap: Option<f64>,
    /// Whether trained models of its family have activations beyond the range of f16.
    pub overflows_f16: bool,
    /// The module of the embeddings.
    pub embedding_module: String,
    /// What comes before a layer's number in its parameters' names.
    pub layers_module: String,
    /// The module of the output weights.
    pub output_module: String,
    /// What PEFT calls the layers, if the model that it loads has them within a larger one.
    pub layers_module_in_peft: Option<String>,
    /// Pairs of a prefix that names may have in the weight files, and the prefix that it stands for.
    pub stored_prefixes: Vec<(String, String)>,
    /// The prefixes of stored tensors that are no part of the text model, and that nothing here computes with.
    pub skipped_prefixes: Vec<String>,
    /// The prefixes of the image encoder's stored tensors. They are skipped too, unless the encoder is trained.
    pub encoder_prefixes: Vec<String>,
}

impl Outline {
    /// That of a model with Llama's names, separate output weights and no factors.
    pub fn new(vocab_size: i64, hidden_size: i64, num_hidden_layers: usize) -> Self {
        Self {
            vocab_size,
            hidden_size,
            num_hidden_layers,
            max_positions: None,
            tie_word_embeddings: false,
            pad_token_id: None,
            embedding_scale: 1.0,
            logit_divisor: 1.0,
            logit_cap: None,
            overflows_f16: false,
            embedding_module: "model.embed_tokens".into(),
            layers_module: "model.layers".into(),
            output_module: "lm_head".into(),
            layers_module_in_peft: None,
            stored_prefixes: Vec::new(),
            skipped_prefixes: Vec::new(),
            encoder_prefixes: Vec::new(),
        }
    }

    /// What the model calls the tensor that a file calls `stored_name`. `None` if it is no part of the model.
    pub fn own_name(&self, stored_name: &str) -> Option<String> {
        let is_skipped = self.skipped_prefixes.iter().any(|prefix| stored_name.starts_with(prefix));
        (!is_skipped && !self.is_of_encoder(stored_name)).then(|| self.renamed(stored_name))
    }

    /// What an encoder that is not trained calls the tensor `stored_name`. `None` if it is no part of that.
    pub fn name_in_encoder(&self, stored_name: &str) -> Option<String> {
        self.is_of_encoder(stored_name).then(|| self.renamed(stored_name))
    }

    fn is_of_encoder(&self, stored_name: &str) -> bool {
        self.encoder_prefixes.iter().any(|prefix| stored_name.starts_with(prefix))
    }

    fn renamed(&self, stored_name: &str) -> String {
        let mut prefixes = self.stored_prefixes.iter();
        let renamed = prefixes.find_map(|(stored, own)| Some(format!("{own}{}", stored_name.strip_prefix(stored)?)));
        renamed.unwrap_or_else(|| stored_name.into())
    }
}
