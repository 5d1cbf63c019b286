//! Model downloads, tokenizers, chat templates, data sets and rewards.
