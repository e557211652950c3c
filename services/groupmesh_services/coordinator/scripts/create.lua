local request_id, format, directory, config, launch, max_nodes, seat_ms, revision, state =
  unpack(ARGV)
if get('request_id') == request_id then return end
if redis.call('HDEL', meta, 'rejected') == 1 or (get('revision') or '0') ~= revision then
  -- These groups may be why it failed, or were sampled and scored under other settings.
  redis.call('DEL', queues.score, pending, scored, accepted)
end
detach()
redis.call('HDEL', meta, 'error', 'user_error', 'step', 'proven:sample', 'proven:score', 'rendezvous_bytes')
redis.call('DEL', hosts, rendezvous)
redis.call('HSET', meta, 'request_id', request_id, 'format', format, 'directory', directory,
  'config', config, 'state', state, 'launch', launch, 'max_nodes', max_nodes, 'seat_ms', seat_ms,
  'revision', revision)
moved()
announce('run')
