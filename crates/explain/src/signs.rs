//! What NCCL, CUDA, verbs, frameworks, launchers and diagnostic tools print.
//!
//! In a message the leftmost sign wins, or the earlier in this table if two start together, and the
//! search goes on behind it. A pattern starts with plain words. It covers the words that tell one case from another and little
//! else, since in a long log only matches with new words are kept.

/// What a sign says about the health of a job.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Role {
    /// Context, which is no error in itself.
    Fact,
    /// An error with a cause of its own.
    Fault,
    /// An error that usually follows another.
    Echo,
}

macro_rules! signs {
    ($($role:ident $name:ident $($pattern:literal)|+;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub(crate) enum Sign { $($name,)* }

        impl Sign {
            pub(crate) const ALL: &[Self] = &[$(Self::$name,)*];

            pub(crate) fn role(self) -> Role {
                match self { $(Self::$name => Role::$role,)* }
            }

            pub(crate) fn pattern(self) -> String {
                match self { $(Self::$name => [$($pattern),+].join("|"),)* }
            }
        }
    };
}

signs! {
    // Warnings that NCCL gets over.
    Fact Harmless
        r"Could not find (real path of /sys/class/net|a path for pattern)"
        | r"Accept failed:? Resource temporarily unavailable" | r"wrong magic"
        | r"Got (non-fatal )?async (error )?event ?: (client rereg|GID table|port active|LID change|P_Key|SM change|communication est)"
        | r"GID table changed" | r"unknown event type" | r"remote FLID configured as zero"
        | r"No NVML" | r"Could not open XML (topology|graph) file" | r"not dumping topology"
        | r"(Cannot initialize CollNet|CollNet (is not supported|currently only))"
        | r"User asked for a m"
        | r"NCCL_\w+( value \d+|=\d+)? (is greater than|is too big|is being ignored|set to a value greater)"
        | r"CTAs \d+ is larger than" | r"total number of sockets is greater" | r"Max rings reached"
        | r"Failed to (open libgdrapi|find CUDA library|initialize GDRCopy)" | r"dlv?sym failed on"
        | r"CC On, Multi-GPU" | r"Cannot get incoming CPU" | r"Maximum retry reached for"
        | r"NET/OFI (Only EFA provider is supported|(aws-ofi-nccl )?initialization failed|Failed to initialize \w+ protocol)"
        | r"NUMA auto balancing enabled" | r"from kernel command line which can lead";

    // allhands.
    Fault OwnCause r"\. \[[a-z][a-z0-9]*(-[a-z0-9]+)+\]";
    Fact OwnMisspelling r"(NCCL|ALLHANDS)_\w+ is not a( known)? setting";
    Fact OwnProgress r"collectives finished: \d+; last call: [\w ]{1,80}";
    Fault OwnError r"allhands: ";

    // The set-up.
    Fact Version r"NCCL version:? 2\.\d+\.\d+(\+cuda\d+)?" | r"is using nccl==2\.\d+\.\d+";
    Fact BuiltAgainst r"nccl-headers=\d+ nccl-library=\d+";
    Fact DriverVersion r"cudaDriverVersion \d+";
    Fact BadSetting r"Invalid value \S+ for NCCL_\w+";
    Fact Setting
        r"NCCL_(IB_(GID_INDEX|HCA|DISABLE)|SOCKET_IFNAME|NET|NET_GDR_LEVEL|PROTO|ALGO)( set by environment to |=)[^\s\\]{1,60}";
    Fact Interfaces
        r"(Bootstrap ?: Using|NET/Socket : Using|Using interface|; OOB)( (\[\d+\])?[\w.@-]+(:[\w.:%*<>-]+)?){1,16}";
    Fact Adapters r"NET/IB : Using( \[\d+\][\w+]+:\d+/[A-Za-z/]+){1,32}";
    Fact NoAdapter r"NET/IB : No device found";
    Fact NoVerbs
        r"Failed to open libibverbs" | r"NET/OFI (Unable to find a protocol|No eligible providers)"
        | r"NET/OFI (Could(n.t| not) find any optimal|OFI fi_getinfo\(\) call failed)";
    Fact Network r"Using network [A-Za-z]\w+";
    Fact Plugin
        r"Plugin Path :" | r"Loaded net plugin" | r"Successfully loaded external (network )?plugin";
    Fact NoPlugin
        r"No plugin found" | r"Using internal net(work)? plugin" | r"NET/Plugin: Could not find";
    Fact Transport r"via (P2P|SHM|direct shared memory|NET/[A-Za-z][\w ]+/\d+(\(\d+\))?(/GDRDMA)?)";
    Fact Size r" n[rR]anks \d+( nNodes \d+)?";
    Fact Mnnvl r"MNNVL 1";
    Fact ChosenGid r"GID \d+ \([0-9A-F]+/";
    Fact GpudirectOff r"NET/(IB|OFI|AWS|Libfabric)[\w ]{0,12}: GPU Direct RDMA Disabled for HCA";
    Fact GpudirectOn r"GPU Direct RDMA (\([\w-]+\) )?[Ee]nabled";
    Fact Ready r"Init COMPLETE" | r"Connected all (rings|trees)";
    Fact Finished r"Out of bounds values : 0 OK" | r"Avg bus bandwidth" | r"Destroy COMPLETE";
    Fact Trace r"\.(cc|cu|c|h):\d+ -> \d";

    // Pasted output of other tools.
    Fact GidRow r"(fe80|0000):0000:0000:0000(:[0-9a-f]{4}){4}[ \t]+([\d.]+[ \t]+)?[vV][12]";
    Fact Matrix
        r"GPU0([ \t]+(GPU\d+|NIC\d+|mlx\w+)){1,64}"
        | r"(GPU\d+|NIC\d+|mlx\w+)([ \t]+(X|NV\d+|PIX|PXB|PHB|NODE|SYS|SOC)){2,64}";
    Fact PortState
        r"(State|Physical state): +(Active|Down|Initializing|Polling|Disabled)"
        | r"state:\s+(PORT_|\d: )(ACTIVE|DOWN|INIT)";
    Fact RdmaHardware r"[Ll]ink[ _]layer:\s+(InfiniBand|Ethernet)" | r"FI_PROVIDER=.?efa";
    Fact AcsOn r"ACSCtl:\s+SrcValid(\+|- TransBlk. ReqRedir\+)";
    Fact IommuFault
        r"nvidia.{0,60}IO_PAGE_FAULT" | r"AMD-Vi: Event logged \[IO_PAGE_FAULT"
        | r"DMAR: \[DMA (Read|Write)";
    Fact Memlock r"max locked memory +\(kbytes, -l\) +\w+" | r"RLIMIT_MEMLOCK is \d+";
    Fact ShmSize r"(shm|tmpfs) +64M +[\d.]+[KM]? +[\d.]+[KM]? +\d+% /dev/shm";

    // The machine.
    Fault ShmFull
        r"[Ff]ailed to extend /dev/shm" | r"posix_fallocate failed"
        | r"caused by insufficient shared memory" | r"out of shared memory"
        | r"unable to write to file </torch_";
    Fault ShmDenied
        r"(shm_open|mkstemp) failed ?: (Permission|Read-only|No such file|Operation not|Function not)"
        | r"failed to create shared memory file" | r"unlink shared memory \S+ failed"
        | r"Call to shm_unlink failed";
    Fault ShmSegment r"Error while (creating|attaching to) shared memory segment";
    Fault BusError
        r"Bus error" | r"SIGBUS" | r"Caught signal 7" | r"exitcode ?: -7" | r"return code = -7";
    Fault NoDescriptors r"[Tt]oo many open files" | r"UDS: [\w /-]{1,80} : 24";
    Fault NoSysfs
        r"Could not find real path of /sys/(class/pci_bus|bus/pci|devices)"
        | r"Attribute (busid|class|link_\w+) of node pci not found"
        | r"could not find CPU close to GPU";
    Fault WrongLibrary
        r"undefined (symbol:?|reference to) .?p?nccl[A-Z]\w+"
        | r"NCCL library (version )?is (too old|not backwards)"
        | r"compiled with too old version of NCCL" | r"(Unable|Failed) to load NCCL library"
        | r"libnccl\.so[.\d]*: (cannot open shared|version)";

    // GPUs.
    Fault DuplicateGpu r"Duplicate GPU detected" | r"Multiple Ranks are using the same GPU";
    Fact NvlsSkipped r"Failed to bind NVLink SHARP.{1,160}Proceeding without NVLS";
    Fault FabricManager
        r"Failed to bind NVLink SHARP.{0,160}" | r"[Ff]abric [Mm]anager.{0,80}(n.t|not) match"
        | r"Failed to start NVIDIA fabric manager";
    Fault NoImex
        r"MNNVL \(cliqueSize \d+\) is available but not" | r"MNNVL is not supported on this system";
    Fault PeerAccess
        r"failed to (open|get) CUDA IPC handle" | r"failed to peer with device"
        | r"cudaIpc(Get|Open)MemHandle failed" | r"P2P is disabled between NVLINK connected GPUs";
    Fault OldDriver
        r"driver on your system is too old" | r"CUDA Driver version found is"
        | r"CUDA driver is older than" | r"unsupported display driver"
        | r"forward compatibility was attempted";
    Fault CudaError
        r"(Cuda|CUDA|HIP) failure[^']{0,60}('[\w ,/-]{1,80})?"
        | r"(CUDA|Cuda) [Ee]rror:? (\S+:\d+ )?'?[\w ,/-]{1,80}" | r"Error 80\d: [\w ]{1,60}"
        | r"CUDA out of memory" | r"CUDA_ERROR_(SYSTEM_NOT_READY|NO_BINARY_FOR_GPU)"
        | r"cudaError(SystemNotReady|InsufficientDriver)" | r"system not yet initialized"
        | r"CUDA driver version is insufficient" | r"no kernel image is available"
        | r"peer access is not supported";
    Echo GpuAllocation r"Failed to CUDA (malloc|calloc)";
    Fact CumemFrame r"ncclCuMemHost(Enable|Alloc)";
    Fault GpuFault
        r"NVRM: Xid \(\S+ \d+" | r"fallen off the bus" | r"Driver/library version mismatch";

    // RDMA.
    Fact AdapterDenied
        r"Call to ibv_(open_device|get_device_list) failed" | r"NET/IB : Unable to open device"
        | r"no userspace device-specific driver found" | r"couldn.t load driver .lib(mlx5|efa)"
        | r"couldn.t open config directory .\S*libibverbs" | r"does not support the kernel ABI";
    Fault NoNetwork
        r"Error: network \w[\w ]{0,20} not found" | r"Failed to initialize any NET plugin";
    Fault GidUnreadable r"failed in ncclIbRoceGetVersionNum";
    Fault Registration
        r"Call to ibv_(reg_\w+|create_(cq|qp)|alloc_pd) failed( with error [\w /]{1,40})?"
        | r"NET/OFI (Unable to register memory|Couldn.t (enable|allocate) endpoint|Couldn.t open CQ)"
        | r"set max locked memory \(ulimit -l\)";
    Fault ModifyQp r"Call to ibv_modify_qp failed( with (error|\d+) [\w ]{1,40})?";
    Echo Flushed r"(completion )?with (error |status=)(5,? |IBV_WC_WR_FLUSH_ERR)";
    Fault Completion
        r"with (error |status=)(\w+\()?\d+\)?,? (opcode|vendor)"
        | r"completion with (error |status=)\d+";
    Fault FabricTimeout
        r"(Unresponsive|unresponsive) receiver" | r"Unreachable remote"
        | r"NET/OFI [\w ]{1,40} completed with error" | r"Unable to insert remote address";
    Fact PortDown
        r"async (fatal |error )?event ?: port error" | r"mlx5_core \S+ \S+ Link down"
        | r"mlx5_core.{1,60}Cable unplugged";
    Fault AccessViolation r"local access violation work queue error" | r"Local protection error on";
    Fault MixedAdapters
        r"Attempted to (merge|connect) incompatible devices"
        | r"device is incompatible with the local" | r"with different link_layer"
        | r"Detected mixed local Net device counts";
    Fact UnequalAdapters r"has a different number of devices";

    // Sockets.
    Fault NoInterface
        r"no socket interface found" | r"NET/Socket : no interface found"
        | r"No usable listening interface" | r"No IP interface found"
        | r"no device found (matching|after excluding)" | r"Unable to find address for: ";
    Fault OtherSubnet r"No interface found in the same subnet";
    Fact ConnectRetry r"[Cc]onnect (to \S+ )?returned [\w ]{1,40}, retrying";
    Fault Connect
        r"[Cc]onnect to \S* ?(failed|returned)" | r"Call to connect (failed|timeout)"
        | r"connect returned [\w ]{1,40}, exceeded" | r"Connect: exceeded (retries|timeouts)"
        | r"Gloo connectFullMesh failed" | r"client socket has timed out after";
    Fault WrongSocketType r"wrong type [34] != [34]";

    // Ranks that disagree.
    Fault VersionsDiffer
        r"Mismatched NCCL version detected" | r"NCCL version mismatch with remote peer";
    Fault GarbledBootstrap r"Message truncated : received";
    Fault BadAddress
        r"with family \d+ is neither" | r"Socket creation failed : Address family"
        | r"Unsupported address family type";
    Fault RanksDiffer r"Bootstrap Root : (mismatch in|rank \d+ of \d+ ranks has already)";
    Fault CallsDiffer
        r"message truncated :" | r"collective mismatch error" | r"Mismatched collective detected"
        | r"Detected mismatch between collectives" | r"DDP expects same model across all ranks"
        | r"appears not to match (sizes|strides) of the same param"
        | r"Tried to allocate more than 1EB" | r"Collectives differ in the following";

    // What follows a failure.
    Echo Watchdog r": WorkNCCL\((SeqNum=\d+, )?OpType=\w+(, NumelIn=\d+)?";
    Echo Timeout
        r"Watchdog caught collective operation timeout" | r"Timeout at NCCL work"
        | r"watchdog got stuck" | r"Heartbeat monitor timed out"
        | r"got error: (Socket Timeout|wait timeout)" | r"RuntimeError: Socket Timeout"
        | r"Timed out (after \d+ seconds waiting for clients|initializing process group|waiting \d+ms for)"
        | r"failed to pass monitoredBarrier" | r"waiting for remainder of ranks"
        | r"DistStoreError: wait timeout"
        | r"(Received|Observed) (a |flight recorder )?(dump|timeout) signal" | r"NCCL timeout in"
        | r"timed out in blocking wait" | r"milliseconds before timing out";
    Fact Behind r"ranks? ha(ve|s) launched up to operation \d+";
    Echo Closed
        r"Connection (closed|reset) by (remote )?peer" | r"remote process exited"
        | r"ncclRemoteError" | r"[Ff]ailed to recv, got 0 bytes"
        | r"(failed ?|got error): Broken pipe" | r"process(es)? (is|are) considered dead"
        | r"PEER_DEAD";
    Echo Killed
        r"exitcode ?: -9" | r"Signal 9 \(SIGKILL\)" | r"(on|with) signal (9|SIGKILL)"
        | r"return code = -9" | r"oom[-_]kill" | r"OOMKilled" | r"Out of memory: Kill"
        | r"task \d+: (Killed|Out Of Memory)"
        | r"killed due to (memory pressure|the node running low)";
    Echo Crashed r"Segmentation fault" | r"SIGSEGV" | r"Caught signal 11" | r"core dumped";
    Echo Exception
        r"(Runtime|NotImplemented|Permission|Value|Key|Index|Type|Assertion|Attribute|FileNotFound|OS|Name|Memory|ZeroDivision)Error(:|$)";
    Echo Fallout
        r"\[(Proxy [Ss]ervice|Service thread|Proxy Progress|Rem Allocator)[ \w]{0,8}\]"
        | r"Proxy Call to rank" | r"Socket recv failed while polling" | r"ncclProxy\w+ call to"
        | r"is in abort state" | r"commReclaim: " | r"commDestroySync: "
        | r"communicator encountered a fatal error" | r"Got CQE with error"
        | r"Call to open failed" | r"Attempt to use communicator before";
    Echo Failed
        r"NCCL ([Ee]rror|failure|communicator was aborted)"
        | r"nccl(System|Internal|UnhandledCuda)Error" | r"ncclInvalid(Usage|Argument)"
        | r"unhandled (system|cuda) error" | r"Dist(Backend|Network|Store)Error"
        | r"ChildFailedError" | r"Traceback \(most recent call last\)" | r"terminate called"
        | r"Out of bounds values : \d+ FAILED" | r"exited (with non-zero status|on signal)"
        | r"srun: error" | r"Test failure \w+\.cu" | r"\[(Async|Proxy|Progress) [Tt]hread\]"
        | r"DUE TO TIME LIMIT";

    // `scan` gives this to a warning that has no other sign; the pattern matches nothing.
    Fault UnknownWarning r"[a&&b]";
}

impl Sign {
    /// Whether NCCL prints it at `INFO` when it gets over the error.
    pub(crate) fn is_moot_at_info(self) -> bool {
        use Sign::*;
        matches!(
            self,
            CudaError
                | ModifyQp
                | Registration
                | Connect
                | Closed
                | Fallout
                | ShmDenied
                | ShmFull
                | NoSysfs
                | PeerAccess
                | NoInterface
                | WrongLibrary
                | Completion
                | Flushed
                | Exception
        )
    }
}
