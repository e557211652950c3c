local token, reason, user_error = unpack(ARGV)
if token ~= '' and get('token') ~= token then return false end
if get('state') == 'running' then
  redis.call('HSET', meta, 'state', reason == '' and 'succeeded' or 'failed', 'error', reason,
    'user_error', user_error)
  -- A trainer that gives up has judged its groups. One that died has not.
  if token ~= '' and reason ~= '' then redis.call('HSET', meta, 'rejected', 1) end
  announce('run')
end
return true
