//! Finds members, constants and functions in the kernel's type information.
//!
//! The format is in the kernel's `Documentation/bpf/btf.rst`. aya parses it too, but does not
//! expose the members of a struct.

use foldhash::HashMap;

const MAGIC: u16 = 0xeb9f;
const TYPE_BYTES: usize = 12;
const MEMBER_BYTES: usize = 12;
/// Types that nest deeper than this are taken to refer to themselves, as only damaged BTF does.
const DEPTH: u32 = 16;

const STRUCT: u32 = 4;
const UNION: u32 = 5;
const ENUM: u32 = 6;
const FUNC: u32 = 12;

#[derive(Debug, Eq, PartialEq, thiserror::Error)]
pub enum BtfError {
    #[error("it is not BTF, or is cut short")]
    Malformed,
    #[error("it has a kind of type ({0}) that this release of mountscope does not know")]
    UnknownKind(u32),
}

#[derive(Clone, Copy)]
struct Type<'a> {
    name: u32,
    info: u32,
    /// A size or a type id, depending on the kind.
    operand: u32,
    /// The data that follows the fixed part, such as the members of a struct.
    tail: &'a [u8],
}

impl Type<'_> {
    fn kind(&self) -> u32 {
        self.info >> 24 & 0x1f
    }

    /// The length of `tail`. The numbers are the kernel's `BTF_KIND_*`.
    fn tail_bytes(&self) -> Result<usize, BtfError> {
        let items = (self.info & 0xffff) as usize;
        match self.kind() {
            2 | 7..=12 | 16 | 18 => Ok(0),
            1 | 14 | 17 => Ok(4),
            3 => Ok(12),
            ENUM | 13 => Ok(items * 8),
            STRUCT | UNION | 15 | 19 => Ok(items * MEMBER_BYTES),
            kind => Err(BtfError::UnknownKind(kind)),
        }
    }

    /// Whether this only wraps another type: a typedef, volatile, const, restrict or type tag.
    fn is_alias(&self) -> bool {
        matches!(self.kind(), 8..=11 | 18)
    }
}

pub struct Btf<'a> {
    /// For the BTF of a module, that of the kernel. A module's type ids and string offsets go on
    /// from where the kernel's end.
    base: Option<&'a Btf<'a>>,
    types: Vec<Type<'a>>,
    strings: &'a [u8],
    structs: HashMap<&'a [u8], Vec<Type<'a>>>,
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

impl<'a> Btf<'a> {
    pub fn parse(data: &'a [u8], base: Option<&'a Btf<'a>>) -> Result<Self, BtfError> {
        let section = |at| {
            let start = word(data, 4)? as usize + word(data, at)? as usize;
            data.get(start..)?.get(..word(data, at + 4)? as usize)
        };
        let sections =
            section(8).zip(section(16)).filter(|_| data.starts_with(&MAGIC.to_ne_bytes()));
        let (mut rest, strings) = sections.ok_or(BtfError::Malformed)?;
        let mut btf = Self { base, types: Vec::new(), strings, structs: HashMap::default() };
        while !rest.is_empty() {
            let (head, after) = rest.split_at_checked(TYPE_BYTES).ok_or(BtfError::Malformed)?;
            let [name, info, operand] = bytemuck::pod_read_unaligned(head);
            let mut found = Type { name, info, operand, tail: &[] };
            (found.tail, rest) =
                after.split_at_checked(found.tail_bytes()?).ok_or(BtfError::Malformed)?;
            if found.kind() == STRUCT && name != 0 {
                let name = btf.string(name);
                btf.structs.entry(name).or_default().push(found);
            }
            btf.types.push(found);
        }
        Ok(btf)
    }

    /// Answers a query: `sizeof STRUCT`, `enum CONSTANT`, or `STRUCT.MEMBER.MEMBER` for an offset in
    /// bytes. Alternatives are separated by `|`, and the first that this kernel has is used.
    pub fn query(&self, query: &str) -> Option<u32> {
        query.split('|').find_map(|spelling| match spelling.split_once(' ') {
            Some(("sizeof", name)) => Some(self.structs_named(name).first()?.operand),
            Some(("enum", name)) => self.constant(name),
            _ => {
                let (name, members) = spelling.split_once('.')?;
                self.structs_named(name).iter().find_map(|outer| self.offset(*outer, members))
            }
        })
    }

    /// Each function's name, and how many parameters it has.
    pub fn functions(&self) -> impl Iterator<Item = (&'a [u8], u32)> {
        let functions = self.types.iter().filter(|found| found.kind() == FUNC);
        functions.filter_map(|found| {
            Some((self.string(found.name), self.by_id(found.operand)?.info & 0xffff))
        })
    }

    fn structs_named(&self, name: &str) -> &[Type<'a>] {
        match (self.structs.get(name.as_bytes()), self.base) {
            (Some(own), _) => own,
            (None, Some(base)) => base.structs_named(name),
            (None, None) => &[],
        }
    }

    fn constant(&self, name: &str) -> Option<u32> {
        let mut values = self
            .types
            .iter()
            .filter(|found| found.kind() == ENUM)
            .flat_map(|found| found.tail.chunks_exact(8));
        word(values.find(|value| word(value, 0).is_some_and(|at| self.is_named(at, name)))?, 4)
    }

    fn offset(&self, mut outer: Type<'a>, members: &str) -> Option<u32> {
        let mut total: u32 = 0;
        for name in members.split('.') {
            let (bits, inner) = self.member(outer, name, DEPTH)?;
            total = total.checked_add(bits)?;
            outer = inner;
        }
        Some(total / 8)
    }

    /// A member's offset in bits, and its type. Looks inside anonymous structs and unions.
    fn member(&self, outer: Type<'a>, wanted: &str, depth: u32) -> Option<(u32, Type<'a>)> {
        if !matches!(outer.kind(), STRUCT | UNION) || depth == 0 {
            return None;
        }
        // With the top bit of `info` set, the offset's top byte is the width of a bit field.
        let mask = if outer.info >> 31 == 1 { 0xff_ffff } else { u32::MAX };
        outer.tail.chunks_exact(MEMBER_BYTES).find_map(|member| {
            let [name, id, bits]: [u32; 3] = bytemuck::pod_read_unaligned(member);
            if name == 0 {
                let (inner_bits, inner) = self.member(self.resolve(id)?, wanted, depth - 1)?;
                return Some(((bits & mask).checked_add(inner_bits)?, inner));
            }
            self.is_named(name, wanted).then(|| Some((bits & mask, self.resolve(id)?)))?
        })
    }

    fn resolve(&self, id: u32) -> Option<Type<'a>> {
        let aliases = std::iter::successors(self.by_id(id), |alias| self.by_id(alias.operand));
        aliases.take(DEPTH as usize).find(|found| !found.is_alias())
    }

    fn by_id(&self, id: u32) -> Option<Type<'a>> {
        let index = (id as usize).checked_sub(1)?;
        match self.base {
            Some(base) if index < base.types.len() => base.by_id(id),
            base => self.types.get(index - base.map_or(0, |base| base.types.len())).copied(),
        }
    }

    fn strings_from(&self, at: u32) -> &'a [u8] {
        match self.base {
            Some(base) if (at as usize) < base.strings.len() => base.strings_from(at),
            base => self
                .strings
                .get(at as usize - base.map_or(0, |base| base.strings.len())..)
                .unwrap_or_default(),
        }
    }

    fn string(&self, at: u32) -> &'a [u8] {
        std::ffi::CStr::from_bytes_until_nul(self.strings_from(at))
            .map_or(&[], std::ffi::CStr::to_bytes)
    }

    fn is_named(&self, at: u32, name: &str) -> bool {
        self.strings_from(at)
            .strip_prefix(name.as_bytes())
            .is_some_and(|rest| rest.first() == Some(&0))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{
        collection::vec,
        prelude::{any, prop_assert_eq, proptest},
    };

    use super::{Btf, BtfError};

    fn encode(types: &[u32], strings: &[u8]) -> Vec<u8> {
        let length = types.len() as u32 * 4;
        let header = [0x0001_eb9f, 24, 0, length, length, strings.len() as u32];
        [bytemuck::cast_slice(&header), bytemuck::cast_slice(types), strings].concat()
    }

    /// `int; union { int b; }; const of that; struct s { int a; <the const>; }; enum { e = 7 }`
    fn kernel() -> Vec<u8> {
        let types: [&[u32]; 5] = [
            &[0, 1 << 24, 4, 32],
            &[0, 5 << 24 | 1, 4, 5, 1, 0],
            &[0, 10 << 24, 2],
            &[1, 4 << 24 | 2, 16, 3, 1, 0, 0, 3, 64],
            &[0, 6 << 24 | 1, 4, 7, 7],
        ];
        encode(&types.concat(), b"\0s\0a\0b\0e\0")
    }

    #[test]
    fn queries_reach_into_anonymous_members() {
        let data = kernel();
        let btf = Btf::parse(&data, None).unwrap();
        let answers = ["s.a", "s.gone|s.b", "sizeof s", "enum e", "s.a.b", "t.a"]
            .map(|query| btf.query(query));
        assert_eq!(answers, [Some(0), Some(8), Some(16), Some(7), None, None]);
    }

    #[test]
    fn a_module_builds_on_the_kernel() {
        let data = kernel();
        let module = encode(&[9, 4 << 24 | 1, 24, 3, 4, 32], b"m\0");
        let base = Btf::parse(&data, None).unwrap();
        let btf = Btf::parse(&module, Some(&base)).unwrap();
        assert_eq!([btf.query("m.a.b"), btf.query("s.b")], [Some(12), Some(8)]);
    }

    proptest! {
        #![proptest_config(mountscope_testing::seeded())]

        #[test]
        fn damage_gives_an_error_or_an_answer_but_no_panic(
            edits in vec((any::<usize>(), 0..16u8), 1..6),
            cut in 0..100usize,
        ) {
            let mut data = kernel();
            prop_assert_eq!(Btf::parse(&data[..cut], None).err(), Some(BtfError::Malformed));
            for (at, byte) in edits {
                let at = at % data.len();
                data[at] = byte;
            }
            if let Ok(btf) = Btf::parse(&data, None) {
                let _ = (["s.b.a", "sizeof s", "enum e"].map(|query| btf.query(query)), btf.functions().count());
                prop_assert_eq!(btf.query("absent.a"), None);
            }
        }
    }
}
