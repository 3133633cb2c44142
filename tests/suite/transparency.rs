//! A traced program behaves as it does without a tracer.
