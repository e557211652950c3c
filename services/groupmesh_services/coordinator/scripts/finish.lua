local token, state, reason, user_error, reject = unpack(ARGV)
if token ~= '' and get('token') ~= token then return false end
if get('state') == 'running' or get('state') == 'pending' then
  redis.call('HSET', meta, 'state', state, 'error', reason, 'user_error', user_error)
  if reject == '1' then redis.call('HSET', meta, 'rejected', 1) end
  redis.call('DEL', hosts, rendezvous, engines)
  announce('run')
end
return true
