//! End-to-end tests: the real binary, real compiled programs, real debug registers.

mod support;

mod api;
mod conditions;
mod coverage;
mod crashes;
mod debug_files;
mod differential;
mod errors;
mod fortran;
mod growth;
mod guests;
mod harm;
mod in_guest;
mod kallsyms;
mod kernel_names;
mod languages;
mod libraries;
mod long_runs;
mod manual;
mod names_in_view;
mod objects;
mod optimized;
mod output;
mod pages;
mod places;
mod portable;
mod reports;
mod scripts;
mod servers;
mod session;
mod stores;
mod terminal;
mod trust;
mod why;
mod wide;
