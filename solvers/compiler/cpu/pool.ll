; The native half of pool.py. A job's word is its serial number times 65536, plus its number of chunks.
; A share's word is the serial number of the last job taken from it, times 65536, plus its next chunk.
;
; Nothing here counts on x86's strong ordering of memory. The caller releases the job's word and a worker acquires
; it, which publishes the entry and all that earlier kernels wrote. Each worker releases its count of finished
; chunks and the caller acquires the total, which publishes their results, and ends every read of the entry before
; the next is stored. A stale share's word only fails the exchange. Whether a replay is under way is a mere hint.

%Entry = type { ptr, i64, i64, i64, ptr }       ; as in pool.py
%Claim = type { i64, i64, i64, i64 }            ; 1, the bytes of its work's records, those to its mark, its runs
%Table = type { ptr, i64, [0 x %Entry] }        ; the pool or null, the number of entries, the entries
%Pool = type {                                  ; each on cache lines of its own:
  i64, i64, [14 x i64],                         ; 0 threads, 1 whether a replay is under way
  i64, ptr, [14 x i64],                         ; 3 the job's word, 4 its entry
  i64, [15 x i64],                              ; 6 chunks that workers have finished
  [0 x [16 x i64]] }                            ; 8 the word of each thread's share

declare i32 @sched_yield()

; Two chunks may each hold a claim to the same work, and the first to come does it. Returns the bytes to skip.
; Each claim counts its runs, and the work's mark is the highest count so far, so nothing is ever reset.
; The mark publishes no data, and so needs no ordering.
define internal i64 @claim(ptr %record) {
  %fields = load %Claim, ptr %record
  %length = extractvalue %Claim %fields, 1
  %distance = extractvalue %Claim %fields, 2
  %earlier = extractvalue %Claim %fields, 3
  %runs = add i64 %earlier, 1
  %runs.at = getelementptr %Claim, ptr %record, i32 0, i32 3
  store i64 %runs, ptr %runs.at
  %mark.at = getelementptr i8, ptr %record, i64 %distance
  %mark = atomicrmw umax ptr %mark.at, i64 %runs monotonic
  %won = icmp ult i64 %mark, %runs
  %lost = select i1 %won, i64 0, i64 %length
  ret i64 %lost
}

define internal void @run_chunk(ptr %entry, i64 %chunk) {
start:
  %fields = load %Entry, ptr %entry
  %records = extractvalue %Entry %fields, 0
  %chunk.size = extractvalue %Entry %fields, 2
  %record.size = extractvalue %Entry %fields, 3
  %first = mul i64 %chunk, %chunk.size
  %end = add i64 %first, %chunk.size
  br label %look
look:
  %offset = phi i64 [%first, %start], [%next, %on]
  %record = getelementptr i8, ptr %records, i64 %offset
  %kind = load i64, ptr %record                 ; 0 if this chunk is shorter than others
  switch i64 %kind, label %call [i64 0, label %done i64 1, label %claim]
claim:
  %lost = call i64 @claim(ptr %record)
  br label %on
call:
  %function = inttoptr i64 %kind to ptr
  %arguments = getelementptr i64, ptr %record, i64 1
  call void %function(ptr %arguments)
  br label %on
on:
  %skipped = phi i64 [%lost, %claim], [0, %call]
  %after = add i64 %offset, %record.size
  %next = add i64 %after, %skipped
  %more = icmp ult i64 %next, %end
  br i1 %more, label %look, label %done
done:
  ret void
}

; Spin politely, and after a while let another process have the core.
define internal void @wait(i64 %spins) {
  %long = icmp ugt i64 %spins, 500
  br i1 %long, label %yield, label %spin
spin:
  call void @pause()
  ret void
yield:
  call i32 @sched_yield()
  ret void
}

; Whether a thread that has waited so long should take from the others' shares. Doing so at once would move the
; data of a short job between caches, only because its owner heard of it a little later.
define internal i1 @is_overdue(i64 %spins) {
  %overdue = icmp eq i64 %spins, 100
  ret i1 %overdue
}

; Run all the chunks of a job that can be claimed, from this thread's own share or from anyone's. Returns how many.
define internal i64 @help(ptr %pool, i64 %job, i64 %thread, i1 %anyones) {
start:
  %threads = load i64, ptr %pool
  %shares = select i1 %anyones, i64 %threads, i64 1
  %chunks = and i64 %job, 65535
  %serial = sub i64 %job, %chunks
  %entry.at = getelementptr %Pool, ptr %pool, i32 0, i32 4
  br label %share
share:
  %turn = phi i64 [0, %start], [%turn.next, %next]
  %ran.before = phi i64 [0, %start], [%ran, %next]
  %owner.wrapped = add i64 %thread, %turn
  %owner = urem i64 %owner.wrapped, %threads
  %word.at = getelementptr %Pool, ptr %pool, i32 0, i32 8, i64 %owner
  %first.scaled = mul i64 %owner, %chunks
  %end.scaled = add i64 %first.scaled, %chunks
  %first.chunk = udiv i64 %first.scaled, %threads
  %end.chunk = udiv i64 %end.scaled, %threads
  %first = add i64 %serial, %first.chunk
  %end = add i64 %serial, %end.chunk
  br label %look
look:
  %ran = phi i64 [%ran.before, %share], [%ran, %claim], [%ran.more, %run]
  %word = load atomic i64, ptr %word.at acquire, align 8
  %untouched = icmp ult i64 %word, %first
  %ticket = select i1 %untouched, i64 %first, i64 %word
  %left = icmp ult i64 %ticket, %end            ; never true for a job that is over
  br i1 %left, label %claim, label %next
claim:
  %following = add i64 %ticket, 1
  %outcome = cmpxchg ptr %word.at, i64 %word, i64 %following acq_rel acquire
  %won = extractvalue { i64, i1 } %outcome, 1
  br i1 %won, label %run, label %look
run:
  %entry = load ptr, ptr %entry.at              ; steady, as the job cannot end without this chunk
  %chunk = sub i64 %ticket, %serial
  call void @run_chunk(ptr %entry, i64 %chunk)
  %ran.more = add i64 %ran, 1
  br label %look
next:
  %turn.next = add i64 %turn, 1
  %more = icmp ult i64 %turn.next, %shares
  br i1 %more, label %share, label %done
done:
  ret i64 %ran
}

define internal void @run_entry(ptr %pool, ptr %entry) {
start:
  %fields = load %Entry, ptr %entry
  %chunks = extractvalue %Entry %fields, 1
  %guard = extractvalue %Entry %fields, 4
  %guarded = icmp ne ptr %guard, null
  br i1 %guarded, label %check, label %choose
check:
  %flag = load i64, ptr %guard
  %stopped = icmp ne i64 %flag, 0
  br i1 %stopped, label %done, label %choose
choose:
  %several = icmp ugt i64 %chunks, 1
  %pooled = icmp ne ptr %pool, null
  %shared = and i1 %several, %pooled
  br i1 %shared, label %post, label %alone
alone:
  %chunk = phi i64 [0, %choose], [%chunk.next, %alone]
  call void @run_chunk(ptr %entry, i64 %chunk)
  %chunk.next = add i64 %chunk, 1
  %more = icmp ult i64 %chunk.next, %chunks
  br i1 %more, label %alone, label %done
post:
  %job.at = getelementptr %Pool, ptr %pool, i32 0, i32 3
  %entry.at = getelementptr %Pool, ptr %pool, i32 0, i32 4
  %finished.at = getelementptr %Pool, ptr %pool, i32 0, i32 6
  %finished.before = load atomic i64, ptr %finished.at acquire, align 8
  %goal = add i64 %finished.before, %chunks
  %last = load atomic i64, ptr %job.at monotonic, align 8
  %last.end = or i64 %last, 65535
  %serial = add i64 %last.end, 1
  %job = add i64 %serial, %chunks
  store ptr %entry, ptr %entry.at
  store atomic i64 %job, ptr %job.at release, align 8
  br label %take
take:
  %owed.before = phi i64 [%goal, %post], [%owed, %spin]
  %spins.before = phi i64 [0, %post], [%spins.next, %spin]
  %anyones = phi i1 [false, %post], [true, %spin]
  %ran = call i64 @help(ptr %pool, i64 %job, i64 0, i1 %anyones)
  %owed = sub i64 %owed.before, %ran
  br label %join
join:
  %spins = phi i64 [%spins.before, %take], [%spins.next, %spin]
  %finished = load atomic i64, ptr %finished.at acquire, align 8
  %pending = icmp ne i64 %finished, %owed
  br i1 %pending, label %spin, label %done
spin:
  call void @wait(i64 %spins)
  %spins.next = add i64 %spins, 1
  %overdue = call i1 @is_overdue(i64 %spins)
  br i1 %overdue, label %take, label %join
done:
  ret void
}

define internal void @replay(ptr %table, i64 %times) {
start:
  %mode = call i64 @flush_denormals()
  %pool = load ptr, ptr %table
  %count.at = getelementptr %Table, ptr %table, i32 0, i32 1
  %count = load i64, ptr %count.at
  br label %round
round:
  %left = phi i64 [%times, %start], [%left.next, %each]
  %left.next = sub i64 %left, 1
  %again = icmp sgt i64 %left, 0
  br i1 %again, label %each, label %done
each:
  %index = phi i64 [0, %round], [%index.next, %each]
  %entry = getelementptr %Table, ptr %table, i32 0, i32 2, i64 %index
  call void @run_entry(ptr %pool, ptr %entry)
  %index.next = add i64 %index, 1
  %more = icmp ult i64 %index.next, %count
  br i1 %more, label %each, label %round
done:
  call void @set_mode(i64 %mode)
  ret void
}

; A worker's loop. It returns, to sleep in Python, once no replay has been under way for a while.
define internal void @work(ptr %pool, i64 %thread) {
start:
  %mode = call i64 @flush_denormals()
  %active.at = getelementptr %Pool, ptr %pool, i32 0, i32 1
  %job.at = getelementptr %Pool, ptr %pool, i32 0, i32 3
  %finished.at = getelementptr %Pool, ptr %pool, i32 0, i32 6
  br label %look
look:
  %seen = phi i64 [0, %start], [%job, %busy], [%job, %report], [%seen, %idle]
  %spins = phi i64 [0, %start], [%spins.after, %busy], [%spins.after, %report], [%spins.next, %idle]
  %job = load atomic i64, ptr %job.at acquire, align 8
  %old = icmp eq i64 %job, %seen
  %overdue = call i1 @is_overdue(i64 %spins)
  %in.time = xor i1 %overdue, true
  %resting = and i1 %old, %in.time
  %spins.next = add i64 %spins, 1
  br i1 %resting, label %idle, label %busy
busy:
  %ran = call i64 @help(ptr %pool, i64 %job, i64 %thread, i1 %old)
  %spins.after = select i1 %old, i64 %spins.next, i64 0
  %any = icmp ne i64 %ran, 0
  br i1 %any, label %report, label %look
report:
  atomicrmw add ptr %finished.at, i64 %ran release
  br label %look
idle:
  call void @wait(i64 %spins)
  %active = load atomic i64, ptr %active.at monotonic, align 8
  %wanted = icmp ne i64 %active, 0
  %patient = icmp ult i64 %spins, 3000
  %stay = or i1 %wanted, %patient
  br i1 %stay, label %look, label %done
done:
  call void @set_mode(i64 %mode)
  ret void
}
