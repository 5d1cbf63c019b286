//! Steps of real sizes, and machines that other work shares.

mod long_steps;
mod plans;
mod shared_machine;
mod time;
