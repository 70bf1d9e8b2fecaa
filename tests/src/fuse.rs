//! A FUSE filesystem whose server can hang or die.
