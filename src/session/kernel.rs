//! What is particular to watching the kernel: CPUs as seats, modules that come and go, the rate guard.

use super::engine::Engine;
use super::seats::SeatState;
use super::space::{Placement, Space, SpaceId};
use crate::arch;
use crate::arming::{Context, ThreadInfo, kernel_memory};
use crate::model::{Result, Trap};
use crate::symbols::VMLINUX;
use crate::target::{Kernel, Loader, Mappings, Sideband, procfs};
use std::ffi::OsString;
use std::rc::Rc;

/// The key of the kernel's own space among those of processes.
const KERNEL_PID: i32 = -1;

impl Engine {
    pub fn open_kernel(&mut self, needs_names: bool) -> Result<()> {
        let memory = kernel_memory();
        let kernel = Kernel::open(
            &self.options.symbols.kernel_files,
            true,
            !needs_names,
            memory.clone(),
            &self.images.search,
        )?;
        self.kernel = Some(kernel.into()).into();
        self.kernel_modules = Kernel::module_list();
        self.notices = Sideband::open(&[-1]);
        let id = self.add_space(
            KERNEL_PID,
            Space::new(
                Mappings::empty(&self.images, KERNEL_PID),
                memory,
                Loader { ready: true, ..Loader::default() },
            ),
        );
        for cpu in procfs::online_cpus() {
            self.seat_cpu(id, cpu);
        }
        Ok(())
    }

    pub fn kernel_space(&self) -> SpaceId {
        self.space_of[&KERNEL_PID]
    }

    /// The kernel, for a hit in it. For a process it is opened only now.
    pub fn kernel_for(&self, raw: &Trap) -> Option<Rc<Kernel>> {
        let open = || {
            Kernel::open(&self.options.symbols.kernel_files, true, true, kernel_memory(), &self.images.search)
        };
        raw.in_kernel.then(|| self.kernel.get_or_init(|| open().ok().map(Rc::new)).clone())?
    }

    fn seat_cpu(&mut self, id: SpaceId, cpu: u32) {
        let context = Context::Cpu(cpu);
        self.seats.insert(
            context,
            SeatState { space: id, thread_info: ThreadInfo::default(), awaits_thread_pointer: false },
        );
        self.counts.seats_covered += 1;
        self.space_mut(id).seats.push(context);
        self.bind_all_own(id, context);
    }

    /// Starts the command for whose duration the kernel is watched.
    pub fn launch_beside_kernel(&mut self, command: &[OsString]) -> Result<()> {
        if !command.is_empty() {
            self.flush();
            self.child = Some(self.tracer.launch(command, self.options.null_stdin, false)?);
        }
        Ok(())
    }

    pub fn kernel_values_readable(&self) -> bool {
        self.spaces[&self.kernel_space()].memory.is_readable()
    }

    pub fn check_kernel(&mut self) {
        for breakpoint in self.arming.take_too_hot() {
            let Some(armed) = self.breakpoints.get(breakpoint) else { continue };
            for hot in armed.watches() {
                if self.watch(hot.watch).enabled {
                    self.cool_off(hot.watch);
                }
            }
        }
        let id = self.kernel_space();
        for cpu in procfs::online_cpus() {
            if !self.seats.contains_key(&Context::Cpu(cpu)) {
                self.seat_cpu(id, cpu);
                self.program_or_warn(Context::Cpu(cpu));
            }
        }
        self.check_modules();
        self.ended |= !self.relay.is_session && self.enabled_watches().is_empty();
    }

    fn cool_off(&mut self, watch: u32) {
        let rate = self.options.max_rate;
        self.disarm(watch);
        let reason = format!("its rate passed {rate} hits a second, which slows the whole machine");
        self.announce_disarmed(watch, reason + "; --max-rate sets the limit");
        self.blind_spot(format!("Watch {watch} disarmed itself when its rate passed {rate} hits a second."));
    }

    /// Drops the watches of modules that have gone, before their memory is used for something else.
    pub fn check_modules(&mut self) {
        let modules = Kernel::module_list();
        if modules == self.kernel_modules {
            return;
        }
        let gone: Vec<String> = self
            .kernel_modules
            .iter()
            .filter(|module| !modules.contains(module))
            .map(|(name, _)| name.clone())
            .collect();
        self.kernel_modules = modules;
        for watch in self.enabled_watches() {
            if let Some(module) = self.module_of(watch).filter(|module| gone.contains(module)) {
                self.disarm(watch);
                self.announce_disarmed(watch, format!("the module {module} was unloaded"));
            }
        }
        if let Some(kernel) = self.kernel.get().and_then(Option::as_ref) {
            kernel.reload_modules();
        }
        for space in self.spaces.values_mut() {
            space.explainer = Default::default();
        }
        self.arming.forget_sites();
    }

    /// A function that every unload passes through, if a watch lies in a module. Without kprobes the
    /// kernel would refuse the breakpoint.
    pub fn module_unload_hook(&self) -> Option<u64> {
        let kernel = self.kernel.get()?.as_ref().filter(|_| self.is_kernel())?;
        self.enabled_watches().into_iter().find_map(|watch| self.module_of(watch))?;
        let proper = kernel
            .modules()
            .into_iter()
            .next()
            .filter(|proper| proper.own_symbol("register_kprobe").is_some())?;
        proper.own_symbol("free_module").or_else(|| proper.own_symbol("module_arch_cleanup"))
    }

    /// Takes its turn among the hits, so that later ones, on memory that was reused, are dropped.
    pub fn module_unloading(&mut self, raw: &Trap) {
        let record = raw.registers.map(|registers| registers.general[usize::from(arch::FIRST_ARGUMENT)]);
        let Some(module) = record.and_then(|addr| self.kernel.get()?.as_ref()?.holding(addr, false)) else {
            return;
        };
        let (id, name) = (self.kernel_space(), &module.image.name);
        for watch in self.enabled_watches() {
            if self.module_of(watch).as_ref() == Some(name) {
                self.retire(id, watch, format!("the module {name} was unloaded"));
            }
        }
        self.reseat_or_warn(id);
    }

    /// The kernel module in whose memory a watch lies.
    fn module_of(&self, watch: u32) -> Option<String> {
        let Placement::Placed { place, .. } = self.spaces[&self.kernel_space()].placements.get(&watch)?
        else {
            return None;
        };
        let home = place
            .home
            .clone()
            .or_else(|| self.kernel.get()?.as_ref()?.holding(place.fixed_addr()?, false))?;
        Some(home.image.name.clone()).filter(|name| name != VMLINUX)
    }
}
