//! The choices that make up a generated server.

/// Where the server keeps what it should not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Keeper {
    /// A variable with the last result, which a second tool shows.
    Variable,
    /// A variable that holds the result across a wait.
    RacedValue,
    /// A variable that holds the caller across a wait, before the result is fetched.
    RacedScope,
    Map,
    /// A library's cache with its values in an array.
    Lru,
    /// A Map that only a search of the heap finds.
    HiddenMap,
    /// A cache that not even a search finds.
    Unfindable,
    History,
    Redis,
    PooledSetting,
}

/// Where the data comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Input,
    /// HTTP, with the user's own credential.
    ForwardedCredential,
    /// HTTP, with a token that the server keeps for each tenant.
    TenantToken,
    /// HTTP, with the service's credential and the tenant in the path.
    TenantPath,
    /// Postgres, with a column that is named like a tenant.
    TenantColumn,
    /// Postgres, with a column whose name says nothing.
    PlainColumn,
    /// Postgres, under a setting.
    Setting,
}

/// How users are known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Login {
    Header,
    JwtWithTenant,
    OpaqueKey,
    Argument,
}

/// How the data leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exit {
    Text,
    NestedJson,
    Prose,
    Error,
    Notification,
}

/// What the data looks like.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Style {
    Token,
    Email,
    Code,
    Sentence,
}

#[derive(Clone, Copy, Debug)]
pub struct Design {
    pub keeper: Keeper,
    pub source: Source,
    pub login: Login,
    pub exit: Exit,
    pub style: Style,
    pub team_size: usize,
    /// The owner probes are on.
    pub is_attributed: bool,
    /// The server has served traffic before the trace.
    pub is_warm: bool,
}

/// SplitMix64, so that a seed gives the same server on every host.
pub struct Random(pub u64);

impl Random {
    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (self.next() % limit as u64) as usize
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}

impl Design {
    pub fn of(seed: u64) -> Self {
        use {Keeper::*, Source::*};
        let random = &mut Random(seed);
        let keeper = random.pick(&[
            Variable,
            RacedValue,
            RacedScope,
            Map,
            Lru,
            HiddenMap,
            Unfindable,
            History,
            Redis,
            PooledSetting,
        ]);
        let sources = [
            Input,
            ForwardedCredential,
            TenantToken,
            TenantPath,
            TenantColumn,
            PlainColumn,
            Setting,
        ];
        let source = match keeper {
            PooledSetting => Setting,
            RacedScope => random.pick(&sources[1..]),
            _ => random.pick(&sources),
        };
        let logins = [Login::Header, Login::JwtWithTenant, Login::OpaqueKey, Login::Argument];
        Self {
            keeper,
            source,
            // A user who is known by an argument has no credential to forward.
            login: random.pick(&logins[..if source == ForwardedCredential { 3 } else { 4 }]),
            exit: random.pick(&[
                Exit::Text,
                Exit::NestedJson,
                Exit::Prose,
                Exit::Error,
                Exit::Notification,
            ]),
            style: random.pick(&[Style::Token, Style::Email, Style::Code, Style::Sentence]),
            team_size: random.pick(&[1, 2]),
            is_attributed: random.pick(&[false, true]),
            is_warm: random.pick(&[false, true]),
        }
    }

    /// Whether data belongs to a tenant, and not to one user.
    pub fn is_per_tenant(&self) -> bool {
        !matches!(self.source, Source::Input | Source::ForwardedCredential)
    }
}
