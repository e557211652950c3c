local request_id, format, directory, config = unpack(ARGV)
if get('request_id') == request_id then return end
if redis.call('HDEL', meta, 'rejected') == 1 then
  -- These groups may be why it failed, and would fail it again after the cause is fixed.
  redis.call('DEL', queues.score, pending, scored, accepted)
end
detach()
redis.call('HDEL', meta, 'error', 'user_error', 'host', 'step')
redis.call('HSET', meta, 'request_id', request_id, 'format', format, 'directory', directory,
  'config', config, 'state', 'pending')
announce('run')
