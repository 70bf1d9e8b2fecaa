//! What the daemon and its commands report: the table, calls, the stream and the socket.
