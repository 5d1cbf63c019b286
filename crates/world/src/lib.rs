//! Components, system sets and the job protocol.
