//! Faults of disks, engines and limits, none of which may give a wrong video, a hang or lost work.

mod console;
mod disk;
mod frozen;
mod hand_over;
mod inputs;
mod memory;
mod no_thread;
mod outputs;
mod resume;
mod signals;
mod threads;
mod two_runs;
