//! Where the members are that we read, in the structs of the running kernel.
//!
//! Each is given as a query for [`Btf::query`]. A filesystem's structs are often in a module that is
//! loaded after the daemon has started, so those are looked up when they are first needed.

use std::cell::OnceCell;

use mountscope_sys::{btf::Btf, sysfs};

use crate::probes::ProbeError;

pub trait Layout: Sized {
    /// The module that has the structs, unless they are built in.
    const MODULE: &str;

    /// Fails with the first query that has no answer.
    fn resolve(btf: &Btf<'_>) -> Result<Self, &'static str>;
}

/// Declares structs of offsets. The members after `optional` are those that only some kernels have.
macro_rules! layouts {
    ($(struct $name:ident in $module:literal {
        $($member:ident = $query:literal,)*
    } $(optional { $($optional:ident = $optional_query:literal,)* })?)*) => {$(
        pub struct $name {
            $(pub $member: u64,)*
            $($(pub $optional: Option<u64>,)*)?
        }

        impl Layout for $name {
            const MODULE: &str = $module;

            fn resolve(btf: &Btf<'_>) -> Result<Self, &'static str> {
                Ok(Self {
                    $($member: btf.query($query).ok_or($query)?.into(),)*
                    $($($optional: btf.query($optional_query).map(u64::from),)*)?
                })
            }
        }
    )*};
}

layouts! {
    struct Core in "vmlinux" {
        task_fs = "task_struct.fs",
        task_sleeps = "task_struct.nvcsw",
        fs_root = "fs_struct.root.mnt",
        vfsmount_super = "vfsmount.mnt_sb",
        dentry_super = "dentry.d_sb",
        super_list = "super_block.s_list",
        super_dev = "super_block.s_dev",
        super_magic = "super_block.s_magic",
        super_root = "super_block.s_root",
        super_flags = "super_block.s_flags",
        super_private = "super_block.s_fs_info",
        super_user_ns = "super_block.s_user_ns",
        super_frozen = "super_block.s_writers.frozen",
        super_semaphores = "super_block.s_writers.rw_sem",
        semaphore_size = "sizeof percpu_rw_semaphore",
        semaphore_waiters = "percpu_rw_semaphore.waiters.head",
        waiter_link = "wait_queue_entry.entry",
        waiter_task = "wait_queue_entry.private",
        user_ns_parent = "user_namespace.parent",
        array_pointers = "bpf_array.pptrs",
        super_block_bytes = "super_block.s_blocksize",
        super_device = "super_block.s_bdev",
        vfsmount_root = "vfsmount.mnt_root",
        dentry_hash = "dentry.d_hash.pprev",
        dentry_parent = "dentry.d_parent",
        dentry_inode = "dentry.d_inode",
        counter_sum = "percpu_counter.count",
    } optional {
        counter_parts = "percpu_counter.counters",
        super_quota_flags = "super_block.s_dquot.flags",
    }
    struct Tasks in "vmlinux" {
        leader = "task_struct.group_leader",
        list = "task_struct.tasks",
        pid = "task_struct.tgid",
        started = "task_struct.start_time",
        namespaces = "task_struct.nsproxy",
        mount_namespace = "nsproxy.mnt_ns",
        namespace_inode = "mnt_namespace.ns.inum",
        namespace_changes = "mnt_namespace.event",
        network_namespace = "nsproxy.net_ns",
        network_inode = "net.ns.inum",
    }
    struct Sleeps in "vmlinux" {
        stack_pointer = "task_struct.thread.sp|task_struct.thread.cpu_context.sp",
        state = "task_struct.__state|task_struct.state",
        last_ran = "task_struct.se.exec_start",
        runtime = "task_struct.se.sum_exec_runtime",
        memory = "task_struct.mm",
        lookup = "task_struct.nameidata",
        lookup_name = "nameidata.name",
        lookup_rest = "nameidata.last.name",
        name_text = "filename.name",
        root_dentry = "fs_struct.root.dentry",
        area_memory = "vm_area_struct.vm_mm",
        area_file = "vm_area_struct.vm_file",
        file_inode = "file.f_inode",
        file_mount = "file.f_path.mnt",
        file_dentry = "file.f_path.dentry",
        inode_super = "inode.i_sb",
        inode_mapping = "inode.i_mapping",
        mapping_inode = "address_space.host",
        dentry_name = "dentry.d_name.name",
        mount_vfs = "mount.mnt",
        mount_id = "mount.mnt_id",
        mount_parent = "mount.mnt_parent",
        mount_point = "mount.mnt_mountpoint",
        super_type = "super_block.s_type",
        super_subtype = "super_block.s_subtype",
        super_operations = "super_block.s_op",
        type_name = "file_system_type.name",
        statfs = "super_operations.statfs",
    } optional {
        arrived = "task_struct.sched_info.last_arrival",
        reads = "task_struct.ioac.syscr",
        writes = "task_struct.ioac.syscw",
    }
    struct Clocks in "vmlinux" {
        queue = "task_struct.se.cfs_rq",
        cpu = "cfs_rq.rq",
        clock = "rq.clock",
        task_clock = "rq.clock_task",
    }
    struct Mounts in "vmlinux" {
        super_mounts = "super_block.s_mounts",
        id = "mount.mnt_id",
        root = "mount.mnt.mnt_root",
        flags = "mount.mnt.mnt_flags",
        expiry_mark = "mount.mnt_expiry_mark",
        parent = "mount.mnt_parent",
        point = "mount.mnt_mountpoint",
        children = "mount.mnt_mounts",
        group = "mount.mnt_group_id",
        master = "mount.mnt_master",
        namespace = "mount.mnt_ns",
        namespace_inode = "mnt_namespace.ns.inum",
        counters = "mount.mnt_pcp",
        gets = "mnt_pcp.mnt_count|mnt_pcp.mnt_gets",
    } optional {
        puts = "mnt_pcp.mnt_puts",
        list_member = "mount.mnt_instance",
        next = "mount.mnt_next_for_sb",
    }
    struct Devices in "vmlinux" {
        super_inodes = "super_block.s_inodes",
        inode_list = "inode.i_sb_list",
        inode_device = "inode.i_rdev",
        wrapped_inode = "bdev_inode.vfs_inode",
        holders = "bdev_inode.bdev.bd_holders",
        openers = "bdev_inode.bdev.bd_openers",
        disk = "bdev_inode.bdev.bd_disk",
        disk_private = "gendisk.private_data",
        disk_name = "gendisk.disk_name",
        device_disk = "block_device.bd_disk",
    } optional {
        device_sectors = "block_device.bd_nr_sectors",
    }
    struct Tmpfs in "vmlinux" {
        max_blocks = "shmem_sb_info.max_blocks",
        used_blocks = "shmem_sb_info.used_blocks",
        max_inodes = "shmem_sb_info.max_inodes",
        free_inodes = "shmem_sb_info.free_ispace|shmem_sb_info.free_inodes",
        wrapped_inode = "shmem_inode_info.vfs_inode",
    } optional {
        free_inode_bytes = "shmem_sb_info.free_ispace",
        created = "shmem_inode_info.i_crtime",
    }
    struct Writeback in "vmlinux" {
        backing_device = "super_block.s_bdi",
        dirty = "backing_dev_info.wb.b_dirty",
        queued = "backing_dev_info.wb.b_io",
        requeued = "backing_dev_info.wb.b_more_io",
        dirty_link = "inode.i_io_list",
        in_writeback = "super_block.s_inodes_wb",
        writeback_link = "inode.i_wb_list",
        inode_super = "inode.i_sb",
        page_flags = "inode.i_data.i_pages.xa_flags",
        error = "super_block.s_wb_err",
    }
    // These are apart from the rest of NFS, because Linux 5.10 has their types even with no BTF for its modules.
    struct NfsClient in "nfs" {
        client = "nfs_server.client",
        transport = "rpc_clnt.cl_xprt",
        address = "rpc_xprt.addr",
        network = "rpc_xprt.xprt_net",
        replies = "rpc_xprt.stat.recvs",
    }
    struct Nfs in "nfs" {
        wrapped_inode = "nfs_inode.vfs_inode",
        requests = "nfs_inode.nrequests",
        tasks = "rpc_clnt.cl_tasks",
        task_link = "rpc_task.tk_task",
        task_procedure = "rpc_task.tk_msg.rpc_proc",
        procedure_name = "rpc_procinfo.p_name",
        procedures = "rpc_clnt.cl_maxproc",
        metrics = "rpc_clnt.cl_metrics",
        metrics_size = "sizeof rpc_iostats",
        operations = "rpc_iostats.om_ops",
        bytes_sent = "rpc_iostats.om_bytes_sent",
        bytes_received = "rpc_iostats.om_bytes_recv",
        time = "rpc_iostats.om_execute",
    }
    struct Ext4 in "ext4" {
        flags = "ext4_sb_info.s_ext4_flags",
        mount_flags = "ext4_sb_info.s_mount_flags",
        state = "ext4_sb_info.s_mount_state",
        journal = "ext4_sb_info.s_journal",
        journal_flags = "journal_s.j_flags",
        journal_errno = "journal_s.j_errno",
    } optional {
        aborted_bit = "enum EXT4_MF_FS_ABORTED",
        last_error_time = "ext4_sb_info.s_last_error_time",
    }
    struct Ext4Space in "ext4" {
        on_disk = "ext4_sb_info.s_es",
        free_clusters = "ext4_sb_info.s_freeclusters_counter",
        dirty_clusters = "ext4_sb_info.s_dirtyclusters_counter",
        free_inodes = "ext4_sb_info.s_freeinodes_counter",
        reserved_clusters = "ext4_sb_info.s_resv_clusters",
        overhead = "ext4_sb_info.s_overhead",
        cluster_bits = "ext4_sb_info.s_cluster_bits",
        blocks = "ext4_super_block.s_blocks_count_lo",
        blocks_high = "ext4_super_block.s_blocks_count_hi",
        root_blocks = "ext4_super_block.s_r_blocks_count_lo",
        root_blocks_high = "ext4_super_block.s_r_blocks_count_hi",
        inodes = "ext4_super_block.s_inodes_count",
        wrapped_inode = "ext4_inode_info.vfs_inode",
        inode_flags = "ext4_inode_info.i_flags",
        project = "ext4_inode_info.i_projid",
    }
    struct Xfs in "xfs" {
        state = "xfs_mount.m_opstate",
    }
    struct XfsSpace in "xfs" {
        blocks = "xfs_mount.m_sb.sb_dblocks",
        log_start = "xfs_mount.m_sb.sb_logstart",
        log_blocks = "xfs_mount.m_sb.sb_logblocks",
        inodes_in_block = "xfs_mount.m_sb.sb_inopblock",
        // The first member of the array `m_free` counts the data blocks, and begins with its counter.
        free_blocks = "xfs_mount.m_fdblocks|xfs_mount.m_free",
        set_aside = "xfs_mount.m_alloc_set_aside",
        tree_blocks = "xfs_mount.m_allocbt_blks",
        inodes = "xfs_mount.m_icount",
        free_inodes = "xfs_mount.m_ifree",
        max_inodes = "xfs_mount.m_ino_geo.maxicount",
        quota_flags = "xfs_mount.m_qflags",
        wrapped_inode = "xfs_inode.i_vnode",
        inode_flags = "xfs_inode.i_diflags",
        project = "xfs_inode.i_projid",
    }
    struct Btrfs in "btrfs" {
        state = "btrfs_fs_info.fs_state",
        members = "btrfs_fs_info.fs_devices",
        member_list = "btrfs_fs_devices.devices",
        member_link = "btrfs_device.dev_list",
        member_device = "btrfs_device.bdev",
        device_number = "block_device.bd_dev",
    } optional {
        error = "btrfs_fs_info.fs_error",
        shutdown_bit = "enum BTRFS_FS_STATE_EMERGENCY_SHUTDOWN",
    }
    struct BtrfsSpace in "btrfs" {
        spaces = "btrfs_fs_info.space_info",
        reserve = "btrfs_fs_info.global_block_rsv.size",
        link = "btrfs_space_info.list",
        flags = "btrfs_space_info.flags",
        total = "btrfs_space_info.total_bytes",
        used = "btrfs_space_info.bytes_used",
        read_only = "btrfs_space_info.bytes_readonly",
        disk_total = "btrfs_space_info.disk_total",
        disk_used = "btrfs_space_info.disk_used",
        device_total = "btrfs_device.total_bytes",
        device_used = "btrfs_device.bytes_used",
    }
    struct Overlay in "overlay" {
        count = "ovl_fs.numlayer",
        layers = "ovl_fs.layers",
        work_directory = "ovl_fs.workdir",
        layer_size = "sizeof ovl_layer",
        layer_mount = "ovl_layer.mnt",
    }
    struct Fuse in "fuse" {
        connection = "fuse_mount.fc",
        connected = "fuse_conn.connected|fuse_chan.connected",
        waiting = "fuse_conn.num_waiting|fuse_chan.num_waiting",
    } optional {
        channel = "fuse_conn.chan",
    }
    struct FuseRequest in "fuse" {
        owner = "fuse_req.chan|fuse_req.fm",
        owner_connection = "fuse_chan.conn|fuse_mount.fc",
        connection_dev = "fuse_conn.dev",
        header = "fuse_req.in.h",
        reply_header = "fuse_req.out.h",
        waiters = "fuse_req.waitq.head",
        flags = "fuse_req.flags",
        pending_bit = "enum FR_PENDING",
        force_bit = "enum FR_FORCE",
    }
    struct Smb in "cifs" {
        link = "cifs_sb_info.master_tlink",
        tree = "tcon_link.tl_tcon",
        session = "cifs_tcon.ses",
        server = "cifs_ses.server",
        status = "TCP_Server_Info.tcpStatus",
        in_flight = "TCP_Server_Info.in_flight",
        last_reply = "TCP_Server_Info.lstrp",
        good = "enum CifsGood",
    } optional {
        network = "TCP_Server_Info.net",
    }
    struct FuseDevice in "fuse" {
        owner = "fuse_dev.chan|fuse_dev.fc",
        connection_dev = "fuse_conn.dev",
    } optional {
        owner_connection = "fuse_chan.conn",
    }
    struct Loop in "loop" {
        file = "loop_device.lo_backing_file",
        file_inode = "file.f_inode",
        inode_super = "inode.i_sb",
        size = "inode.i_size",
        sectors = "inode.i_blocks",
    }
    struct CephClient in "libceph" {
        cluster = "ceph_client.fsid",
        osds = "ceph_client.osdc.osds.rb_node",
        homeless = "ceph_client.osdc.homeless_osd",
        osd_node = "ceph_osd.o_node",
        osd_number = "ceph_osd.o_osd",
        osd_requests = "ceph_osd.o_requests.rb_node",
        request_node = "ceph_osd_request.r_node",
        request_started = "ceph_osd_request.r_start_latency",
        left = "rb_node.rb_left",
        right = "rb_node.rb_right",
    }
    struct CephFs in "ceph" {
        client = "ceph_fs_client.client",
        is_blocklisted = "ceph_fs_client.blocklisted",
        metadata_client = "ceph_fs_client.mdsc",
        requests = "ceph_mds_client.request_tree.rb_node",
        request_node = "ceph_mds_request.r_node",
        request_started = "ceph_mds_request.r_start_latency",
        request_operation = "ceph_mds_request.r_op",
        request_flags = "ceph_mds_request.r_req_flags",
    }
    struct Rbd in "rbd" {
        wrapper = "rbd_device.rbd_client",
        client = "rbd_client.client",
    }
    struct DeviceMapper in "dm_mod" {
        deferred = "mapped_device.deferred.head",
        flags = "mapped_device.flags",
    }
}

/// A layout whose module may not be loaded yet.
pub struct Late<L>(OnceCell<Option<L>>);

impl<L: Layout> Late<L> {
    fn new(kernel: &Btf<'_>) -> Self {
        let known = Self::in_module(kernel).or_else(|| L::resolve(kernel).ok());
        Self(known.map_or_else(OnceCell::new, |known| OnceCell::from(Some(known))))
    }

    fn in_module(kernel: &Btf<'_>) -> Option<L> {
        let file = (L::MODULE != "vmlinux").then(|| format!("kernel/btf/{}", L::MODULE))?;
        L::resolve(&Btf::parse(&sysfs::read(&file).ok()?, Some(kernel)).ok()?).ok()
    }

    /// Call this only once the module must be loaded, since a failure is remembered.
    pub fn get(&self) -> Option<&L> {
        let resolve = || {
            let kernel = sysfs::read("kernel/btf/vmlinux").ok()?;
            Self::in_module(&Btf::parse(&kernel, None).ok()?)
        };
        self.0.get_or_init(resolve).as_ref()
    }
}

pub struct Layouts {
    pub core: Core,
    pub tasks: Late<Tasks>,
    pub sleeps: Late<Sleeps>,
    pub clocks: Late<Clocks>,
    pub mounts: Late<Mounts>,
    pub devices: Late<Devices>,
    pub tmpfs: Late<Tmpfs>,
    pub writeback: Late<Writeback>,
    pub nfs_client: Late<NfsClient>,
    pub nfs: Late<Nfs>,
    pub ext4: Late<Ext4>,
    pub xfs: Late<Xfs>,
    pub btrfs: Late<Btrfs>,
    pub ext4_space: Late<Ext4Space>,
    pub xfs_space: Late<XfsSpace>,
    pub btrfs_space: Late<BtrfsSpace>,
    pub overlay: Late<Overlay>,
    pub fuse: Late<Fuse>,
    pub fuse_request: Late<FuseRequest>,
    pub smb: Late<Smb>,
    pub fuse_device: Late<FuseDevice>,
    pub loops: Late<Loop>,
    pub ceph_client: Late<CephClient>,
    pub ceph_fs: Late<CephFs>,
    pub rbd: Late<Rbd>,
    pub device_mapper: Late<DeviceMapper>,
}

impl Layouts {
    pub fn new(btf: &Btf<'_>) -> Result<Self, ProbeError> {
        Ok(Self {
            core: Core::resolve(btf).map_err(ProbeError::Missing)?,
            tasks: Late::new(btf),
            sleeps: Late::new(btf),
            clocks: Late::new(btf),
            mounts: Late::new(btf),
            devices: Late::new(btf),
            tmpfs: Late::new(btf),
            writeback: Late::new(btf),
            nfs_client: Late::new(btf),
            nfs: Late::new(btf),
            ext4: Late::new(btf),
            xfs: Late::new(btf),
            btrfs: Late::new(btf),
            ext4_space: Late::new(btf),
            xfs_space: Late::new(btf),
            btrfs_space: Late::new(btf),
            overlay: Late::new(btf),
            fuse: Late::new(btf),
            fuse_request: Late::new(btf),
            smb: Late::new(btf),
            fuse_device: Late::new(btf),
            loops: Late::new(btf),
            ceph_client: Late::new(btf),
            ceph_fs: Late::new(btf),
            rbd: Late::new(btf),
            device_mapper: Late::new(btf),
        })
    }
}
