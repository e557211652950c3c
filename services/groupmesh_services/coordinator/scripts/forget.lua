local slot, stored = unpack(ARGV)
if redis.call('HGET', scored, slot) ~= stored and redis.call('HGET', pending, slot) ~= stored then
  return
end
for _, hash in ipairs({leases, pending, scored}) do redis.call('HDEL', hash, slot) end
redis.call('ZREM', queues.score, slot)
if tonumber(slot) < tonumber(get('window_end')) then enqueue('sample', slot) end
announce('sample')
