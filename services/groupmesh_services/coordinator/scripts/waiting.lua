-- Says what a run that stands still has: hosts, a trainer, and each queue's slots and leases.
local time = now()
local counts = {time - (get('moved') or time), redis.call('ZCOUNT', hosts, time, '+inf'), get('token') and 1 or 0}
for _, queue in ipairs({queues.sample, queues.score}) do
  table.insert(counts, redis.call('ZCARD', queue))
  table.insert(counts, redis.call('ZCOUNT', queue, time, '+inf'))
end
return counts
