//! Files that tripline writes: none is destroyed unasked, and none shows the target's memory to other users.
