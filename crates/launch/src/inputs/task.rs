//! What a config is resolved for.

/// What is done with a config's models and data.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Task {
    /// Train the policy for the config's steps.
    Train,
    /// Train without the plugins that the program adds or disables, to test the machine.
    SelfTest,
    /// Go through the held-out data once, and change no weight.
    Evaluate,
}
