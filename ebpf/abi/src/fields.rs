//! The kernel's struct members that the probes read.
//!
//! Their offsets differ between kernels, and Rust has no CO-RE, the relocation that adapts C probes
//! to the running kernel. So the agent looks each member up in the kernel's BTF, and passes the
//! offsets in.

/// A group of probes that serve one feature. Each field is listed under the family that cannot work
/// without it.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Family {
    /// Tracing mount syscalls.
    Calls,
    /// Reading a `struct mount`.
    Mounts,
    /// Finding a mount by its unique id.
    Sightings,
    /// Following the kernel's own changes to the tree of mounts.
    Hooks,
    /// Following mount helpers, and the waits for them.
    Helpers,
    /// Following NFS requests. Most of these fields are in the sunrpc module, which may be loaded
    /// after the probes are.
    Nfs,
    /// Timing what grows with the size of a mount table.
    TableCost,
    /// Listing the threads that wait for a filesystem.
    Blocked,
    /// Counting the file calls that fail.
    Errors,
    /// Timing the set-up of volumes.
    Steps,
    /// Fields that no probe depends on. The probes check for [`ABSENT`], and do without them.
    Optional,
}

/// The offset of a field that this kernel lacks.
pub const ABSENT: u32 = u32::MAX;

/// What BTF gave for each field, indexed by [`Field`]: an offset, a size or a constant's value.
pub type Offsets = [u32; Field::ALL.len()];

macro_rules! fields {
    ($($family:ident { $($name:ident = $query:literal,)* })*) => {
        #[derive(Clone, Copy, Debug, Eq, PartialEq)]
        pub enum Field { $($($name,)*)* }

        impl Field {
            /// Each field with its BTF query: `struct.member.member`, `sizeof struct` or
            /// `enum CONSTANT`. Spellings of different kernels are separated by `|`.
            pub const ALL: &[(Field, Family, &str)] = &[$($((Field::$name, Family::$family, $query),)*)*];
        }
    };
}

fields! {
    Calls {
        TaskNsproxy = "task_struct.nsproxy",
        TaskPid = "task_struct.thread_pid",
        TaskLeader = "task_struct.group_leader",
        TaskParent = "task_struct.real_parent",
        TaskId = "task_struct.pid",
        TaskGroupId = "task_struct.tgid",
        TaskState = "task_struct.__state|task_struct.state",
        TaskCredentials = "task_struct.real_cred",
        CredentialsUid = "cred.uid",
        TaskComm = "task_struct.comm",
        TaskFiles = "task_struct.files",
        TaskFs = "task_struct.fs",
        TaskWorks = "task_struct.task_works",
        TaskUserTime = "task_struct.utime",
        TaskCompatWord = "task_struct.thread_info.status|task_struct.thread_info.flags",
        NsproxyMountNs = "nsproxy.mnt_ns",
        MountNsInode = "mnt_namespace.ns.inum",
        MountNsCount = "mnt_namespace.nr_mounts|mnt_namespace.mounts",
        TaskSignals = "task_struct.signal",
        SignalsLive = "signal_struct.live",
        PidLevel = "pid.level",
        PidNumbers = "pid.numbers",
        UpidSize = "sizeof upid",
        UpidNumber = "upid.nr",
        UpidNs = "upid.ns",
        PidNsInode = "pid_namespace.ns.inum",
        FilesTable = "files_struct.fdt",
        FdtableSize = "fdtable.max_fds",
        FdtableFiles = "fdtable.fd",
        FileMount = "file.f_path.mnt",
        FileDentry = "file.f_path.dentry",
        FilePrivate = "file.private_data",
        FileInode = "file.f_inode",
        InodeMode = "inode.i_mode",
        InodeSuper = "inode.i_sb",
        SuperFlags = "super_block.s_flags",
        FsRootMount = "fs_struct.root.mnt",
        FsRootDentry = "fs_struct.root.dentry",
        FsCwdMount = "fs_struct.pwd.mnt",
        FsCwdDentry = "fs_struct.pwd.dentry",
        ContextType = "fs_context.fs_type",
        ContextRoot = "fs_context.root",
        TypeName = "file_system_type.name",
        DentryName = "dentry.d_name.name",
        DentryParent = "dentry.d_parent",
        DentrySuper = "dentry.d_sb",
        SuperDev = "super_block.s_dev",
        SuperType = "super_block.s_type",
        MountVfs = "mount.mnt",
        MountId = "mount.mnt_id",
        MountParent = "mount.mnt_parent",
        MountPoint = "mount.mnt_mountpoint",
        MountRoot = "mount.mnt.mnt_root",
        MountSuper = "mount.mnt.mnt_sb",
        MountWork = "mount.mnt_rcu",
        WorkNext = "callback_head.next",
    }
    Mounts {
        MountNs = "mount.mnt_ns",
        MountFlags = "mount.mnt.mnt_flags",
        MountSource = "mount.mnt_devname",
        MountGroup = "mount.mnt_group_id",
        MountMaster = "mount.mnt_master",
        DentryHashed = "dentry.d_hash.pprev",
        SuperSubtype = "super_block.s_subtype",
        SuperOperations = "super_block.s_op",
        ShowsPath = "super_operations.show_path",
        ShowsSource = "super_operations.show_devname",
    }
    Sightings {
        MountUniqueId = "mount.mnt_id_unique",
        MountNode = "mount.mnt_node",
        MountNsTree = "mnt_namespace.mounts.rb_node",
        MountNsNewest = "mnt_namespace.mnt_last_node",
        NodeLeft = "rb_node.rb_left",
        NodeRight = "rb_node.rb_right",
        NotificationNs = "fsnotify_mnt.ns",
        NotificationId = "fsnotify_mnt.mnt_id",
    }
    Hooks {
        MountChildren = "mount.mnt_mounts.next",
        MountSibling = "mount.mnt_child.next",
        MountPeers = "mount.mnt_share.next",
        MountSlaves = "mount.mnt_slave_list.next",
    }
    Helpers {
        TaskExitCode = "task_struct.exit_code",
        TaskHandlers = "task_struct.sighand",
        SignalsFlags = "signal_struct.flags",
        SignalsExitCode = "signal_struct.group_exit_code",
        HandlersActions = "sighand_struct.action",
        ActionSize = "sizeof k_sigaction",
        ActionHandler = "k_sigaction.sa.sa_handler",
        ActionFlags = "k_sigaction.sa.sa_flags",
        ExecPath = "linux_binprm.filename",
    }
    Nfs {
        TaskFlags = "task_struct.flags",
        NetInode = "net.ns.inum",
        RpcClient = "rpc_task.tk_client",
        RpcTransport = "rpc_task.tk_xprt",
        RpcRequest = "rpc_task.tk_rqstp",
        RpcProcedure = "rpc_task.tk_msg.rpc_proc",
        RpcStarted = "rpc_task.tk_start",
        RpcOwner = "rpc_task.tk_owner",
        ClientProgram = "rpc_clnt.cl_prog",
        ClientTransport = "rpc_clnt.cl_xprt",
        TransportAddress = "rpc_xprt.addr",
        TransportNet = "rpc_xprt.xprt_net",
        RequestReceived = "rpc_rqst.rq_reply_bytes_recvd",
        RequestNode = "rpc_rqst.rq_recv",
        RequestId = "rpc_rqst.rq_xid",
        RequestTask = "rpc_rqst.rq_task",
        TransportRequests = "rpc_xprt.recv_queue.rb_node",
        ProcedureName = "rpc_procinfo.p_name",
    }
    TableCost {
        FilePosition = "file.f_pos",
        SuperMagic = "super_block.s_magic",
    }
    Blocked {
        SleeperFlags = "task_struct.flags",
        SleeperSleeps = "task_struct.nvcsw",
        SleeperSignals = "task_struct.pending.signal",
        SleeperLookup = "task_struct.nameidata",
        LookupMount = "nameidata.path.mnt",
        LookupDentry = "nameidata.path.dentry",
    }
    Errors {
        MappingInode = "address_space.host",
        MappingError = "address_space.wb_err",
        InodeDevice = "inode.i_rdev",
    }
    Steps {
        TaskMemory = "task_struct.mm",
        MemoryArgumentsStart = "mm_struct.arg_start",
        MemoryArgumentsEnd = "mm_struct.arg_end",
        SuperFrozen = "super_block.s_writers.frozen",
    }
    Optional {
        TaskWrites = "task_struct.ioac.syscw",
        SignalsOomMemory = "signal_struct.oom_mm",
        TaskCgroups = "task_struct.cgroups",
        CgroupsUnified = "css_set.dfl_cgrp",
        CgroupsControllers = "css_set.subsys",
        MemoryController = "enum memory_cgrp_id",
        ControllerCgroup = "cgroup_subsys_state.cgroup",
        CgroupLevel = "cgroup.level",
        CgroupNode = "cgroup.kn",
        KernfsId = "kernfs_node.id",
        KernfsName = "kernfs_node.name",
        KernfsParent = "kernfs_node.__parent|kernfs_node.parent",
        // Since Linux 6.17, the propagation flags are in this member instead of `mnt_flags`.
        MountTreeFlags = "mount.mnt_t_flags",
        MountIdmap = "mount.mnt.mnt_idmap",
        IdmapExtents = "mnt_idmap.uid_map.nr_extents",
        IdmapOwner = "mnt_idmap.owner",
        MountUserNs = "mount.mnt.mnt_userns",
        UserNsParent = "user_namespace.parent",
        SuperUserNs = "super_block.s_user_ns",
        // No probe reads these. They show whether a kernel can load modules, and has BTF for them.
        ModuleName = "module.name",
        ModuleBtf = "module.btf_data",
        // Before Linux 6.8, a namespace has its mounts in a list instead of a tree.
        MountNsLast = "mnt_namespace.list.prev",
        MountLink = "mount.mnt_list",
        MountPrevious = "mount.mnt_list.prev",
    }
}
