//! Values and conditions when another thread writes the same place at once.
