//! The names of the options that filesystems have, for telling them from mistakes.

/// A name that several filesystems have is listed under the first of them.
const NAMES: &[&str] = &[
    // The security modules, and the loop devices of mount(8)
    "context defcontext encryption fscontext offset rootcontext seclabel sizelimit smackfsdef \
     smackfsfloor smackfshat smackfsroot smackfstransmute",
    // ext2, ext3 and ext4
    "abort acl auto_da_alloc barrier bh block_validity bsddf bsdgroups check commit data \
     data_err dax debug debug_want_extra_isize delalloc dioread_lock dioread_nolock discard \
     errors extents fc_debug_force fc_debug_max_replay grpid grpjquota grpquota i_version \
     init_itable inlinecrypt inode_readahead_blks journal journal_async_commit journal_checksum \
     journal_dev journal_ioprio journal_path jqfmt max_batch_time max_dir_size_kb \
     mb_optimize_scan mbcache mblk_io_submit min_batch_time minixdf no_mbcache \
     no_prefetch_block_bitmaps noacl noauto_da_alloc nobarrier nobh noblock_validity nocheck \
     nodelalloc nodioread_nolock nodiscard noextents nogrpid noinit_itable nojournal_checksum \
     noload nombcache nomblk_io_submit noquota norecovery noreservation nouid32 nouser_xattr \
     nowarn_on_error oldalloc orlov prefetch_block_bitmaps prjquota quota reservation resgid \
     resuid sb stripe sysvgroups test_dummy_encryption user_xattr usrjquota usrquota \
     warn_on_error xip",
    // XFS
    "allocsize attr2 delaylog errortag filestreams gqnoenforce gquota ikeep inode32 inode64 \
     largeio lifetime logbsize logbufs logdev max_atomic_write max_open_zones noalign noattr2 \
     nodelaylog noikeep nolargeio nolifetime nouuid pqnoenforce pquota qnoenforce rtdev sunit \
     swalloc swidth uqnoenforce uquota wsync",
    // btrfs
    "autodefrag check_int clear_cache compress compress-force datacow datasum degraded device \
     enospc_debug fatal_errors flushoncommit fragment inode_cache max_inline metadata_ratio \
     noautodefrag nodatacow nodatasum noenospc_debug noflushoncommit noinode_cache nologreplay \
     nospace_cache nossd nossd_spread notreelog recovery ref_verify rescan_uuid_tree rescue \
     skip_balance space_cache ssd ssd_spread subvol subvolid subvolrootid thread_pool treelog \
     usebackuproot user_subvol_rm_allowed",
    // F2FS
    "active_logs age_extent_cache alloc_mode atgc background_gc checkpoint checkpoint_merge \
     compress_algorithm compress_cache compress_chksum compress_extension compress_log_size \
     compress_mode data_flush disable_ext_identify disable_roll_forward discard_unit \
     extent_cache fastboot fault_injection fault_type flush_merge fsync_mode gc_merge heap \
     inline_data inline_dentry inline_xattr inline_xattr_size memory mode no_heap \
     nocheckpoint_merge nocompress_extension noextent_cache noflush_merge nogc_merge \
     noinline_data noinline_dentry noinline_xattr prjjquota reserve_root",
    // ZFS
    "caseinsensitive casesensitive mntpoint noxattr posixacl xattr zfsutil",
    // NFS and mount.nfs
    "ac acdirmax acdirmin acregmax acregmin actimeo addr alignwrite bg bsize clientaddr cto \
     fatal_neterrors fg fsc hard intr local_lock lock lookupcache max_connect migration \
     minorversion mountaddr mounthost mountport mountprog mountproto mountvers namlen nconnect \
     nfsprog nfsvers noac noalignwrite nocto nofsc nointr nolock nomigration noposix nordirplus \
     noresvport nosharecache nosloppy nosoftreval notrunkdiscovery port posix proto rdirplus \
     rdma resvport retrans retry rsize sec sharecache sloppy soft softerr softreval tcp timeo \
     trunkdiscovery udp v2 v3 v4 v4.0 v4.1 v4.2 vers write wsize xprtsec",
    // mount.efs
    "accesspoint awscredsuri awsprofile az cafile crossaccount iam mounttargetip netns noocsp \
     notls ocsp rolearn stunnel tls tlsport verify",
    // SMB and mount.cifs
    "backupgid backupuid brl cache cifsacl closetimeo cred credentials cruid dir_mode directio \
     dirmode dom domain domainauto dynperm echo_interval esize file_mode forcegid forcemand \
     forcemandatorylock forceuid gid guest handlecache handletimeout idsfromsid ignore_signature \
     ignorecase iocharset ip linux locallease mapchars mapposix max_cached_dirs max_channels \
     max_credits mfsymlinks min_enc_offload modefromsid modesid multichannel multiuser \
     nativesocket netbiosname noautotune noblocksend nobrl nocase nodelete nodfs nodynperm \
     noforcegid noforceuid nohandlecache nohard nolease nolinux nomapchars nomapposix \
     nomultichannel nonativesocket noperm nopersistenthandles noposixpaths noresilienthandles \
     noserverino nosetuids nosfu nosharesock nosoft nosparse nostrictsync notcpnodelay nounicode \
     nounix pass pass2 password password2 perm persistenthandles posixpaths prefixpath rasize \
     reparse resilienthandles rootfs rwpidforward seal serverino servern setuidfromacl setuids \
     sfu sign signloosely snapshot srcaddr strictcache strictsync symlink symlinkroot tcpnodelay \
     uid unc unicode unix upcall_target username ver witness workgroup",
    // Ceph and mount.ceph
    "abort_on_full asyncreaddir caps_max caps_wanted_delay_max caps_wanted_delay_min \
     cephx_require_signatures cephx_sign_messages conf copyfrom crc crush_location dcache \
     dirstat fs fsid ino32 key mds_namespace mon_addr mount_timeout ms_mode name noasyncreaddir \
     nocephx_require_signatures nocephx_sign_messages nocopyfrom nocrc nodcache nodirstat \
     noino32 nopagecache nopoolperm noquotadf norbytes norequire_active_mds noshare nosparseread \
     notcp_nodelay nowsync osd_idle_ttl osd_request_timeout osdkeepalive pagecache poolperm \
     quotadf rbytes read_from_replica readdir_max_bytes readdir_max_entries recover_session \
     require_active_mds rxbounce secret secretfile share snapdirname sparseread tcp_nodelay \
     write_congestion_kb",
    // Lustre
    "always_ping checksum encrypt flock lazystatfs localflock lruresize network nochecksum \
     noencrypt noflock nolazystatfs nolruresize nouser_fid2path noverbose user_fid2path verbose",
    // GFS2 and OCFS2
    "atime_quantum cluster_stack coherency dir_resv_level first heartbeat hostdata id \
     ignore_local_fs jid localalloc localcaching localflocks loccookie lockproto locktable meta \
     nodebug nodir noloccookie norgrplvb nosuiddir preferred_slot quota_quantum resv_level \
     rgrplvb spectator statfs_percent statfs_quantum suiddir upgrade",
    // 9p, AFS, OrangeFS and vboxsf
    "access afid aname autocell cachetag dfltgid dfltuid dmask dmode dyn fmask fmode ignoreqv \
     locktimeout msize nls nodevmap noextend privport rfdno rq sq timeout trans ttl uname \
     version wfdno",
    // tmpfs, ramfs and hugetlbfs
    "casefold grpquota_block_hardlimit grpquota_inode_hardlimit huge min_size mpol noswap \
     nr_blocks nr_inodes pagesize size strict_encoding usrquota_block_hardlimit \
     usrquota_inode_hardlimit",
    // overlay
    "datadir+ default_permissions fsync index lowerdir lowerdir+ metacopy nfs_export \
     nooverride_creds override_creds redirect_dir upperdir userxattr uuid verity volatile \
     workdir xino",
    // FUSE, virtiofs and libfuse
    "ac_attr_timeout allow_other allow_root async_read atomic_o_trunc attr_timeout auto_cache \
     auto_unmount big_writes blkdev blksize clone_fd congestion_threshold direct_io \
     drop_privileges entry_timeout fd fsname group_id hard_remove kernel_cache large_read \
     max_background max_idle_threads max_read max_readahead max_threads max_write modules \
     negative_timeout no_remote_lock noauto_cache noforget nonempty readdir_ino remember \
     rootmode setuid splice_move splice_read splice_write subdir subtype sync_read use_ino \
     user_id writeback_cache",
    // Common FUSE programs: sshfs, GlusterFS, s3fs, gcsfuse, Mountpoint, JuiceFS, rclone, NTFS-3G
    "IdentityFile ServerAliveCountMax ServerAliveInterval StrictHostKeyChecking allow-delete \
     allow-other allow-overwrite attribute-timeout backup-volfile-servers backupvolfile-server \
     cache-dir cache-size config dbglevel dir-mode direct-io-mode enable-ino32 endpoint \
     entry-timeout fetch-attempts file-mode follow_symlinks iam_role idmap implicit-dirs \
     implicit_dirs key_file log-file log-level mp_umask multipart_size negative-timeout only-dir \
     only_dir parallel_count passwd_file permissions prefix reconnect region remove_hiberfile \
     selinux sigv2 sigv4 ssh_command storage_class streams_interface transform_symlinks \
     transport url use-readdirp use_cache use_path_request_style vfs-cache-mode vfs_cache_mode \
     volfile-max-fetch-attempts writeback xlator-option",
    // FAT, exFAT and NTFS
    "allow_utime blocksize codepage conv cvf_format cvf_options dos1xfloppy dots dotsOK fat \
     flush force hide_dot_files keep_last_dots namecase nfs nodots nohidden nonumtail prealloc \
     quiet rodir shortname showexec showmeta sparse sys_immutable sys_tz time_offset tz umask \
     uni_xlate usefree utf8 windows_names zero_size_dir",
    // ISO 9660, UDF, SquashFS and EROFS
    "adinicb anchor block bs cache_strategy cruft domain_id fileset hide lastblock longad map \
     noadinicb nocompress nodirectio nojoliet norock nostrict novrs overriderockperm partition \
     rootdir sbsector session shortad showassoc threads undelete unhide volume",
    // JFS, NILFS, ReiserFS, HFS+, UBIFS, zonefs and eCryptfs
    "assert auth_hash_name auth_key bulk_read chk_data_crc cipher compr cp creator decompose \
     ecryptfs_check_dev_ruid ecryptfs_cipher ecryptfs_encrypted_view ecryptfs_fn_cipher \
     ecryptfs_fn_key_bytes ecryptfs_fnek_sig ecryptfs_key_bytes ecryptfs_mount_auth_tok_only \
     ecryptfs_passthrough ecryptfs_sig ecryptfs_unlink_sigs ecryptfs_xattr_metadata \
     explicit-open fast_unmount integrity no_bulk_read no_chk_data_crc nodecompose nointegrity \
     norm_unmount order part resize sig type ubi vol",
    // proc, devpts, cgroup, bpf and autofs
    "all clone_children cpuset_v2_mode delegate_attachs delegate_cmds delegate_maps \
     delegate_progs direct favordynmods hidepid ignore indirect max maxproto \
     memory_hugetlb_accounting memory_localevents memory_recursiveprot minproto newinstance \
     nofavordynmods none noprefix nsdelegate pgrp pids_localevents ptmxmode release_agent \
     strictexpire subset",
];

pub fn names() -> impl Iterator<Item = &'static str> {
    NAMES.iter().flat_map(|group| group.split(' '))
}
