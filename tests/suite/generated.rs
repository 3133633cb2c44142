//! Generated programs that know their own writes, watched under every method and backend.
