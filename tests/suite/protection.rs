//! Page protection changes nothing for the program, and notices when it has missed a write.
