//! End-to-end tests: the real binary, real compiled programs, real debug registers.

mod support;

mod conditions;
mod debug_files;
mod errors;
mod languages;
mod libraries;
mod places;
mod portable;
mod session;
mod stores;
mod trust;
