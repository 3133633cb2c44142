//! The kernel as a target: kallsyms, improved by a vmlinux, module debug files and BTF where they exist.

use super::{Identity, Structures};
use crate::model::{Addr, Error, Result, decode_text, plural};
use crate::symbols::{Btf, Elf, Image, Kallsyms, Root, Search, SymbolTable, VMLINUX, build_id_in_notes};
use crate::target::{Loaded, Memory, procfs};
use std::cell::{OnceCell, RefCell};
use std::fs;
use std::path::{Path, PathBuf};
use std::rc::Rc;

const KALLSYMS: &str = "/proc/kallsyms";

/// Files that the user gave in place of the running kernel's own.
#[derive(Clone, Debug, Default)]
pub struct KernelFiles {
    pub kallsyms: Option<PathBuf>,
    pub vmlinux: Option<PathBuf>,
}

struct Part {
    listed: Loaded,
    /// The same part read from its debug file.
    detailed: OnceCell<Option<Loaded>>,
    btf: OnceCell<Option<Rc<Btf>>>,
}

pub struct Kernel {
    /// The kernel proper, then the modules.
    parts: RefCell<Vec<Rc<Part>>>,
    /// Whether this is the running kernel, and not saved files.
    pub live: bool,
    pub word: u64,
    pub memory: Memory,
    search: Search,
    structures: OnceCell<Option<Structures>>,
    identity: OnceCell<Option<Identity>>,
}

fn read_kallsyms(path: &Path, search: &Search) -> Result<Kallsyms> {
    let name = path.display().to_string();
    let read = || Kallsyms::read_file(path);
    let bytes = search.activity.during(format!("reading {name}"), read).map_err(|error| {
        Error::new(format!("cannot read {name}: {error}"))
            .with_hint("give a copy of /proc/kallsyms or a System.map")
    })?;
    let parsed = Kallsyms::parse(&decode_text(&bytes), &name)
        .map_err(|error| if name == KALLSYMS && !bytes.is_empty() { hidden_addresses() } else { error })?;
    if let Some(first) = parsed.bad_lines.first() {
        let count = plural(parsed.bad_lines.len() as u64, "line");
        let warning = Error::new(format!("{count} of {name} could not be read; the first is line {first}"));
        search.warn(warning.with_hint("gaps that span those lines may be too large"));
    }
    Ok(parsed)
}

fn hidden_addresses() -> Error {
    match procfs::sysctl("kernel.kptr_restrict") {
        Some(2) => Error::new("every address in /proc/kallsyms is zero, because kernel.kptr_restrict is 2")
            .with_hint("run `sysctl kernel.kptr_restrict=1`, or give the address as mem:ADDR/LEN"),
        _ if !procfs::has_capability(procfs::CAP_SYSLOG) => {
            let as_user =
                "a user sees them only with kernel.kptr_restrict=0 and perf_event_paranoid at most 1";
            Error::new("every address in /proc/kallsyms is zero, because this user lacks CAP_SYSLOG")
                .with_hint(format!("run as root; {as_user}"))
        }
        _ => Error::new("every address in /proc/kallsyms is zero").with_hint("check kernel.kptr_restrict"),
    }
}

fn release() -> String {
    nix::sys::utsname::uname().map(|name| name.release().to_string_lossy().into()).unwrap_or_default()
}

fn build_id(notes: &str) -> Option<Vec<u8>> {
    build_id_in_notes(&fs::read(notes).ok()?)
}

impl Part {
    fn new(name: &str, symbols: SymbolTable, search: &Search) -> Rc<Self> {
        let listed = Loaded { image: Image::of_symbols(name, symbols, search).into(), bias: 0 };
        Rc::new(Self { listed, detailed: OnceCell::new(), btf: OnceCell::new() })
    }

    fn name(&self) -> &str {
        &self.listed.image.name
    }
}

impl Kernel {
    /// With `live`, the files must describe the running kernel; without, they stand alone.
    /// `names_optional` lets raw addresses be watched where kallsyms hides its own.
    pub fn open(
        files: &KernelFiles,
        live: bool,
        names_optional: bool,
        memory: Memory,
        search: &Search,
    ) -> Result<Self> {
        let listing = files.kallsyms.as_deref().or(live.then_some(KALLSYMS.as_ref()));
        let nothing =
            || Kallsyms { parts: vec![(VMLINUX.into(), SymbolTable::default())], word: 8, bad_lines: vec![] };
        let kallsyms = match listing.map(|path| read_kallsyms(path, search)).transpose() {
            Err(error) if names_optional && files.kallsyms.is_none() => {
                search.warn(
                    Error::new(format!("kernel frames have no names: {error}"))
                        .with_hint(error.hint().unwrap_or("")),
                );
                nothing()
            }
            result => result?.unwrap_or_else(nothing),
        };
        let parts =
            kallsyms.parts.into_iter().map(|(name, symbols)| Part::new(&name, symbols, search)).collect();
        let kernel = Self {
            parts: RefCell::new(parts),
            live,
            word: kallsyms.word,
            memory,
            search: search.clone(),
            structures: OnceCell::new(),
            identity: OnceCell::new(),
        };
        if live && files.kallsyms.is_some() {
            kernel.check_listing()?;
        }
        if let Some(path) = &files.vmlinux {
            let elf = Search::open_elf(path)?;
            if live && build_id("/sys/kernel/notes").is_some_and(|id| elf.build_id != Some(id)) {
                let message = format!("{} is not the running kernel: the build IDs differ", path.display());
                return Err(Error::new(message).with_hint(format!("give the vmlinux of {}", release())));
            }
            let proper = kernel.proper();
            proper.detailed.get_or_init(|| Some(kernel.slid(elf, path, &proper)));
        }
        Ok(kernel)
    }

    /// Arming the addresses of another boot would watch the wrong memory without any sign.
    fn check_listing(&self) -> Result<()> {
        let Ok(running) = read_kallsyms(KALLSYMS.as_ref(), &self.search) else { return Ok(()) };
        if running.parts[0].1.named("_stext").map(|entry| Addr::new(entry.addr))
            == self.proper().listed.own_symbol("_stext")
        {
            return Ok(());
        }
        Err(Error::new("the --kallsyms file is not from this boot: `_stext` is elsewhere now")
            .with_hint("leave --kallsyms out, or give --vmlinux, whose addresses tripline can adjust"))
    }

    fn proper(&self) -> Rc<Part> {
        self.parts.borrow()[0].clone()
    }

    fn slid(&self, elf: Elf, path: &Path, proper: &Part) -> Loaded {
        let linked = Loaded { image: Image::new(VMLINUX, path, Some(elf), &self.search).into(), bias: 0 };
        let slide =
            |name| Some(proper.listed.own_symbol(name)?.wrapping_offset_from(linked.own_symbol(name)?));
        Loaded { bias: slide("_stext").or_else(|| slide("_text")).unwrap_or(0), ..linked.clone() }
    }

    fn find_vmlinux(&self, proper: &Part) -> Option<Loaded> {
        proper.listed.own_symbol("_stext").filter(|_| self.live)?;
        let (id, release) = (build_id("/sys/kernel/notes")?, release());
        let mut candidates = self.search.by_build_id(&id);
        for path in
            [format!("boot/vmlinux-{release}"), format!("lib/modules/{release}/vmlinux"), VMLINUX.into()]
        {
            candidates.extend(self.search.in_debug_dirs(path.as_ref()));
        }
        let own = [format!("/boot/vmlinux-{release}"), format!("/lib/modules/{release}/build/vmlinux")];
        candidates.extend(own.map(|path| (Root::default(), path.into())));
        let (elf, path) =
            self.search.first_match(candidates, "the kernel", |elf| elf.build_id.as_ref() == Some(&id))?;
        Some(self.slid(elf, &path, proper))
    }

    fn find_module_file(&self, part: &Part) -> Option<Loaded> {
        let name = part.name();
        let id = build_id(&format!("/sys/module/{name}/notes/.note.gnu.build-id")).filter(|_| self.live)?;
        let mut candidates = self.search.by_build_id(&id);
        let file = format!("{}.ko*", name.replace('_', "[_-]"));
        for (root, dir) in self.search.in_debug_dirs(format!("lib/modules/{}", release()).as_ref()) {
            let found = glob::glob(&format!("{}/**/{file}", dir.display())).into_iter().flatten().flatten();
            candidates.extend(found.map(|path| (root.clone(), path)));
        }
        candidates.extend(self.search.in_debug_dirs(format!("{name}.ko").as_ref()));
        let (mut elf, path) =
            self.search.first_match(candidates, name, |elf| elf.build_id.as_ref() == Some(&id))?;
        let mut unique = rustc_hash::FxHashMap::default();
        for entry in part.listed.image.symbols().entries() {
            unique.entry(&*entry.name).and_modify(|addr| *addr = None).or_insert(Some(entry.addr));
        }
        elf.place_sections(|name| *unique.get(name)?);
        Some(Loaded { image: Image::new(name, &path, Some(elf), &self.search).into(), bias: 0 })
    }

    fn best(&self, part: &Part) -> Loaded {
        let find =
            || if part.name() == VMLINUX { self.find_vmlinux(part) } else { self.find_module_file(part) };
        part.detailed.get_or_init(find).as_ref().unwrap_or(&part.listed).clone()
    }

    /// The kernel proper at its best, and the modules as kallsyms lists them.
    pub fn modules(&self) -> Vec<Loaded> {
        let parts = self.parts.borrow();
        std::iter::once(self.best(&parts[0]))
            .chain(parts[1..].iter().map(|part| part.listed.clone()))
            .collect()
    }

    /// `module` with its debug file, if there is one.
    pub fn detailed(&self, module: &Loaded) -> Loaded {
        self.part(&module.image.name).map_or_else(|| module.clone(), |part| self.best(&part))
    }

    fn part(&self, name: &str) -> Option<Rc<Part>> {
        self.parts.borrow().iter().find(|part| part.name() == name).cloned()
    }

    /// The part that has a symbol at `addr`. Without `detail`, no debug file is looked for.
    pub fn holding(&self, addr: Addr, detail: bool) -> Option<Loaded> {
        let parts = self.parts.borrow();
        match parts.iter().find(|part| part.listed.symbol_at(addr).is_some()) {
            Some(part) if !detail => Some(part.listed.clone()),
            Some(part) => Some(self.best(part)),
            None => Some(self.best(&parts[0])).filter(|proper| proper.symbol_at(addr).is_some()),
        }
    }

    /// Whether kallsyms lists variables, which takes CONFIG_KALLSYMS_ALL.
    pub fn lists_variables(&self) -> bool {
        let proper = self.proper();
        let symbols = proper.listed.image.symbols();
        symbols.named("init_task").is_some() || symbols.named("start_kernel").is_none()
    }

    pub fn btf(&self, module: &str) -> Option<Rc<Btf>> {
        let load = || {
            let bytes = fs::read(format!("/sys/kernel/btf/{module}")).ok()?;
            let base = if module == VMLINUX { None } else { Some(self.btf(VMLINUX)?) };
            let unusable = |error: &Error| {
                self.search.warn(Error::new(format!("the BTF of {module} is not used: {error}")))
            };
            Btf::parse(&bytes, base).inspect_err(unusable).ok().map(Rc::new)
        };
        self.part(module).filter(|_| self.live)?.btf.get_or_init(load).clone()
    }

    /// `None` without BTF, or where the kernel's memory cannot be read.
    pub fn structures(&self) -> Option<&Structures> {
        let open = || {
            Some(Structures::new(self.memory.is_readable().then(|| self.btf(VMLINUX))??, self.memory.clone()))
        };
        self.structures.get_or_init(open).as_ref()
    }

    pub fn identity(&self) -> Option<&Identity> {
        self.identity.get_or_init(|| Identity::find(self.structures()?)).as_ref()
    }

    /// A symbol of the kernel proper.
    pub fn symbol(&self, name: &str) -> Option<Addr> {
        let proper = self.proper();
        proper.listed.own_symbol(name).or_else(|| self.best(&proper).own_symbol(name))
    }

    /// Whether the kernel allows breakpoints on its code, which takes kprobes.
    pub fn can_be_hooked(&self) -> bool {
        self.symbol("register_kprobe").is_some()
    }

    /// The distance from a per-CPU symbol to this CPU's copy of it.
    pub fn cpu_offset(&self, cpu: u32) -> Option<u64> {
        self.memory.word(self.modules()[0].own_symbol("__per_cpu_offset")? + u64::from(cpu) * 8)
    }

    /// The loaded modules with their addresses. It differs after any load or unload.
    pub fn module_list() -> Vec<(String, String)> {
        let text = fs::read_to_string("/proc/modules").unwrap_or_default();
        let entry = |line: &str| {
            let fields: Vec<_> = line.split(' ').collect();
            (*fields.get(4)? == "Live").then_some((fields[0].to_owned(), (*fields.get(5)?).to_owned()))
        };
        text.lines().filter_map(entry).collect()
    }

    /// Reads the modules' symbols again, keeping what is known of those that have not moved.
    pub fn reload_modules(&self) {
        let Ok(kallsyms) = read_kallsyms(KALLSYMS.as_ref(), &self.search) else { return };
        let first = |symbols: &SymbolTable| symbols.entries().first().map(|entry| entry.addr);
        let parts = kallsyms.parts.into_iter().map(|(name, symbols)| {
            let unmoved =
                |part: &Rc<Part>| name == VMLINUX || first(part.listed.image.symbols()) == first(&symbols);
            self.part(&name).filter(unmoved).unwrap_or_else(|| Part::new(&name, symbols, &self.search))
        });
        let parts = parts.collect();
        self.parts.replace(parts);
    }
}
