//! Model architectures and weight files.
