//! The hooks that tell when an object's or a call's life begins and ends.
