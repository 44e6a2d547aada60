//! What the probes see of HTTP/2. They take headers and bodies from Node, so there are no frames here.

/// A step in the life of an HTTP/2 stream.
///
/// Node names a stream by its object, and nghttp2 by its session and its id. The steps that have the
/// object say so, and all others have the session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "capture", derive(serde::Serialize, serde::Deserialize))]
pub enum Http2Step {
    /// A client has opened a stream, with this object and id. Its first `FieldRead` comes next.
    Accepted,
    /// The request that was just sent has got this object and id.
    Opened,
    /// A name, a zero and a value. Bytes with no zero are more of the last value.
    FieldRead,
    HeadRead,
    DataRead,
    EndRead,
    /// The peer has cancelled the stream.
    Reset,
    /// Part of a list that has, for each field, its name, a zero, its value, a zero and a byte of
    /// flags. The last two bytes are left out. A request has no id yet.
    FieldsSent,
    HeadSent,
    /// As `HeadSent`, with no body to follow.
    LastHeadSent,
    /// With the object.
    DataSent,
    /// With the object.
    EndSent,
}

impl Http2Step {
    /// In the order of their numbers in the kernel's records.
    pub const ALL: [Self; 12] = [
        Self::Accepted,
        Self::Opened,
        Self::FieldRead,
        Self::HeadRead,
        Self::DataRead,
        Self::EndRead,
        Self::Reset,
        Self::FieldsSent,
        Self::HeadSent,
        Self::LastHeadSent,
        Self::DataSent,
        Self::EndSent,
    ];
}
