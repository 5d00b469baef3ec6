//! Faults of disks, engines and limits, none of which may give a wrong video, a hang or lost work.

mod console;
mod hand_over;
mod memory;
mod no_thread;
mod resume;
mod threads;
