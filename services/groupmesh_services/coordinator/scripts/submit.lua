local stage, slot, token, destination, group = unpack(ARGV)
if redis.call('HGET', accepted, stage .. ':' .. slot) == token then return true end
if not holds(stage, slot, token) then return false end

redis.call('HSET', accepted, stage .. ':' .. slot, token)
redis.call('HDEL', leases, slot)
redis.call('HDEL', setbacks, 'failed:' .. slot, 'expired:' .. slot)
redis.call('ZREM', queues[stage], slot)
if destination == 'scored' then
  redis.call('HDEL', pending, slot)
  redis.call('HSET', scored, slot, group)
else
  redis.call('HSET', pending, slot, group)
  -- After a rollback a redraw may lie past the window. Sampling it now would be too stale.
  if destination == 'score' or tonumber(slot) < tonumber(get('window_end')) then
    enqueue(destination, slot)
  end
end
announce(destination)
return true
