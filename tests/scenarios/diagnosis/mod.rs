//! The alerts and `why`, each with the real fault and a near miss.
